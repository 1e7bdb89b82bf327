"""Whole runs on a GPU that is not there: its tensors have a device and a shape, and no values.

python -m tests.gpu.pretend "OVERRIDES" ...

torch's FakeTensorMode refuses an operator on tensors of two devices. What the host reads is noted
with its caller, and made up. This changes torch for good, so it needs a process of its own.
"""

import json
import sys
import tempfile
import traceback
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from cifar_lab import Classifier, console
from cifar_lab.config.hardware.accelerators import CUDA
from cifar_lab.config.settings import parse_config
from cifar_lab.inference.evaluation import evaluate
from cifar_lab.runs.model import TrainedModel
from cifar_lab.training.module.first_weights import new_network
from tests.helpers import train

aten = torch.ops.aten
THREE_STEPS = (
    "trainer.accelerator=cuda", "trainer.max_steps=3", "trainer.log_every_n_steps=9",
    "trainer.compile=false",
)  # fmt: skip
ANSWERED_YES = ("step_boundary._save", "scoring.augmented_logits")  # Finite? Any unsure?


class PretendGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.fakes = FakeTensorMode(allow_non_fake_inputs=True)
        self.readers, self.dtypes, self.in_backward = set(), set(), False
        self.step, self.row_reads = None, 0

    def backward(self, *args, run=torch.autograd._engine_run_backward, **kwargs):
        with patch.object(self, "in_backward", True):
            return run(*args, **kwargs)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is torch.ops.prim.device.default:
            # Autograd's engine would want a stream for each GPU tensor that it passes on.
            is_engine = (
                self.in_backward and not torch.is_grad_enabled()
            )  # as in a block's second run
            return torch.device("meta") if is_engine else args[0].fake_device
        if self.in_backward and kwargs.get("device") == torch.device("meta"):
            kwargs["device"] = torch.device("cuda", 0)
        on_gpu = any(isinstance(leaf, FakeTensor) for leaf in tree_leaves((args, kwargs)))
        target = torch.device(kwargs.get("device") or ("cuda" if on_gpu else "cpu"))
        if not on_gpu and target.type != "cuda":
            return operator(*args, **kwargs)
        if operator is aten._local_scalar_dense.default:
            answer = self.note_read() in ANSWERED_YES
            return answer if args[0].dtype == torch.bool else int(answer)
        if target.type == "cpu":
            self.note_read()
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if operator in (aten.index.Tensor, aten.index_put_.default):
            args = (args[0], tree_map(self.without_mask, args[1]), *args[2:])
        if operator is aten._fused_sgd_.default:  # torch has no fake of it
            (_,) = {t.device for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)}
            return None
        if operator is aten.convolution.default:
            self.dtypes.add(str(args[0].dtype))
        if not on_gpu:  # or the mode would try to really copy them
            args = tree_map_only(torch.Tensor, self.fakes.from_tensor, args)
        with self.fakes:
            return operator(*args, **kwargs)

    def without_mask(self, index):
        if index is None or index.dtype != torch.bool:
            return index
        self.note_read()  # the result's size depends on the mask
        with self.fakes:
            return torch.arange(2, device=index.device)

    def note_read(self):
        own = [f for f in traceback.extract_stack() if Path(f.filename).parent.name != "gpu"]
        frame = next(f for f in reversed(own) if is_a_reader(Path(f.filename)))
        reader = f"{Path(frame.filename).stem}.{frame.name}"
        if self.step == 1:  # from the second step's start to the third's, with no row between
            self.readers.add(reader)
        self.row_reads += reader.startswith("logged_values")
        return reader


def is_a_reader(file):
    return "site-packages" not in file.parts or file.stem == "grad_scaler"


def pretend():
    # Autograd asks the accelerator for its streams. This one has none, and replaces CUDA there.
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("absent")
    torch.autograd.set_multithreading_enabled(False)
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    answers = {
        "torch.cuda._lazy_init": None,
        "torch.cuda.set_device": None,
        "torch.cuda.is_bf16_supported": True,
        "torch.cuda.get_device_capability": (8, 0),
        "torch.cuda.amp.common.amp_definitely_not_available": False,
        "lightning.pytorch.accelerators.cuda.num_cuda_devices": 1,
        "lightning.fabric.accelerators.cuda.num_cuda_devices": 1,
        "lightning.pytorch.accelerators.cuda._check_cuda_matmul_precision": None,
        "lightning.pytorch.accelerators.cuda._clear_cuda_memory": None,
        "lightning.pytorch.strategies.strategy.Strategy.teardown": None,  # it moves to the CPU
        "cifar_lab.training.callbacks.saving.write_checkpoint": None,
    }
    own = {"count": 1, "problem": None, "device_name": "no GPU", "capacity": 10**11, "seed": None}
    own |= {"reset_peak_memory": None, "peak_memory": 1, "keeping_generators": nullcontext()}
    own["synchronize"] = None
    for name, answer in answers.items():
        patch(name, return_value=answer).start()
    for name, answer in own.items():
        patch.object(CUDA, name, return_value=answer).start()

    def move_once(module, convert, apply=torch.nn.Module._apply):
        is_moved = isinstance(next(module.parameters(), None), FakeTensor)
        return module if is_moved else apply(module, convert)

    torch.nn.Module._apply = move_once


def scored_again(done):
    """As `evaluate` and `predict` do it, with new weights in place of those that were not saved."""
    config = parse_config(done.config)
    normalization = {"mean": [0.5] * 3, "std": [0.5] * 3}
    record = done.summary | {"normalization": normalization, "channels_last": True}
    model = TrainedModel(new_network(config, 10), config, record, 3, done.path).eval()
    return len(evaluate(model).logits)


def outcome(overrides):
    gpu = PretendGpu()

    def on_train_batch_start(module, batch, index):
        gpu.step = batch.place.step
        module.start_step(batch)

    try:
        backward = patch("torch.autograd._engine_run_backward", gpu.backward)
        steps = patch.object(Classifier, "on_train_batch_start", on_train_batch_start)
        with tempfile.TemporaryDirectory() as folder, console.muted(), backward, steps, gpu:
            done = train(folder, *THREE_STEPS, *overrides.split())
            summary, scored = done.summary, scored_again(done)
    except Exception:
        return {"error": traceback.format_exc()}
    return {
        "readers": sorted(gpu.readers),
        "dtypes": sorted(gpu.dtypes),
        "row_reads": gpu.row_reads,
        "scored": scored,
    } | summary


if __name__ == "__main__":
    pretend()
    print(json.dumps([outcome(overrides) for overrides in sys.argv[1:]]))
