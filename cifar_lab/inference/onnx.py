"""Export to ONNX, checked against the model."""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch

from cifar_lab.data.shapes import draw_shapes
from cifar_lab.data.transforms import rescale
from cifar_lab.errors import CifarLabError, require_extra
from cifar_lab.files import write_atomically
from cifar_lab.runs.trained_model import TrainedModel

_TOLERANCE = 1e-3  # of the largest logit


def export_onnx(model: TrainedModel, path: Path) -> float:
    """Write the file only if it agrees with the model. Return the largest difference in logits.

    Its input `images` is uint8 of shape (batch, side, side, 3), and its output is `logits`.
    """
    require_extra("onnx", "Export", "onnx", "onnxscript", "onnxruntime")
    import onnxruntime

    images = rescale(torch.from_numpy(draw_shapes(7).images), model.image_size).numpy()
    content = _convert(model, torch.from_numpy(images[:2]))
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    largest = 0.0
    for batch in (images[:1], images):  # neither is the size that was traced
        with torch.no_grad():
            expected = model(torch.from_numpy(batch)).numpy()
        gap = float(abs(session.run(None, {"images": batch})[0] - expected).max())
        if not gap <= _TOLERANCE * max(1.0, float(np.abs(expected).max())):
            raise CifarLabError(
                f"The ONNX file's logits differ from the model's by {gap:.3g}, so it was not "
                "written. Check that the model has no randomness in eval mode."
            )
        largest = max(largest, gap)
    write_atomically(path, content)
    return largest


def _convert(model: TrainedModel, example: torch.Tensor) -> bytes:
    registration = logging.getLogger("torch.onnx._internal.exporter._registration")
    registration.setLevel(logging.ERROR)  # it lists the optional operators that it lacks
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)` is deprecated")
        program = torch.onnx.export(
            model,
            (example,),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    proto.metadata_props.add(key="classes", value=json.dumps(model.classes))
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return proto.SerializeToString()
