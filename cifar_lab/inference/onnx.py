"""The command `export`: an ONNX file, checked against the model."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cifar_lab.config.schema.data import SIDE
from cifar_lab.data.augment.transforms import rescale
from cifar_lab.data.shapes import draw_shapes
from cifar_lab.errors import CifarLabError, require_extra
from cifar_lab.files import write_atomically
from cifar_lab.models.masks import with_fixed_weights
from cifar_lab.runs.model import TrainedModel

_TOLERANCE = 1e-3  # of the largest logit


def export_onnx(model: TrainedModel, path: Path) -> float:
    """Write the file only if it agrees with the model. Return the largest difference in logits.

    Its input `images` is uint8 of shape (batch, height, width, 3), and its output is `logits`.
    """
    require_extra("onnx", "Export", "onnx", "onnxscript", "onnxruntime")
    import onnxruntime

    images = rescale(torch.from_numpy(draw_shapes(7).images), model.image_size).numpy()
    content = _convert(with_fixed_weights(model), torch.from_numpy(images[:2]))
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
            input_names=["squares"],
            opset_version=18,
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    _take_any_size(proto.graph, model)
    resize = model.config.data.resize
    facts = {"image_size": model.image_size, "resize": resize, "white": model.white}
    for key, value in {"classes": model.classes, **facts}.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return proto.SerializeToString()


def _take_any_size(graph: Any, model: TrainedModel) -> None:
    """Put `data.resize` before the graph, as ONNX's own operators. torch exports one size alone."""
    from onnx import parser

    size, stored = model.image_size, max(SIDE, model.image_size)
    # These attributes give Pillow's bicubic filter.
    cubic = 'axes=[1, 2], mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1, antialias=1'
    squaring = {
        "crop": f"""
            in_short = ReduceMin(in_sizes)
            in_square = Concat<axis=0>(in_short, in_short)
            in_cut = CenterCropPad<axes=[1, 2]>(in_floats, in_square)
            in_stored = Resize<{cubic}>(in_cut, , , in_sides)""",
        "squash": f"in_stored = Resize<{cubic}>(in_floats, , , in_sides)",
        "pad": f"""
            in_fit = Resize<{cubic}, keep_aspect_ratio_policy="not_larger">(in_floats, , , in_sides)
            in_stored = CenterCropPad<axes=[1, 2]>(in_fit, in_sides)""",
    }
    # Below 32 px, training goes by way of 32 px. An image that has the model's size stays as it is.
    front = parser.parse_graph(f"""
        front (uint8[batch, height, width, 3] images)
        => (uint8[batch, {size}, {size}, 3] squares) {{
            in_final = Constant<value_ints=[{size}, {size}]>()
            in_usual = Constant<value_ints=[{stored}, {stored}]>()
            in_black = Constant<value_float=0.0>()
            in_white = Constant<value_float=255.0>()
            in_sizes = Shape<start=1, end=3>(images)
            in_same = Equal(in_sizes, in_final)
            in_first, in_second = Split<num_outputs=2>(in_same)
            in_fits = And(in_first, in_second)
            in_sides = Where(in_fits, in_final, in_usual)
            in_floats = Cast<to=1>(images)
            {squaring[model.config.data.resize]}
            in_clipped = Clip(in_stored, in_black, in_white)
            in_sized = Resize<{cubic}>(in_clipped, , , in_final)
            in_within = Clip(in_sized, in_black, in_white)
            in_rounded = Round(in_within)
            squares = Cast<to=2>(in_rounded)
        }}""")
    nodes = [*front.node, *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)
    graph.input[0].CopyFrom(front.input[0])
