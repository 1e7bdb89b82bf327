import os
import subprocess
import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from benchmarks.differences import differences
from cifar_lab.config.hardware.resolve import resolve_hardware
from cifar_lab.config.loading.compose import compose
from cifar_lab.config.plan import check_settings, make_plan
from cifar_lab.data.splits import validation_size
from cifar_lab.errors import Interrupted
from cifar_lab.training.run import run

ROOT = Path(__file__).resolve().parents[1]
# Five steps an epoch, for two epochs.
TINY = (
    "data=shapes", "data.train_size=150", "data.val_size=23", "data.test_size=31",
    "data.batch_size=24", "trainer.max_epochs=2", "trainer.accelerator=cpu",
    "trainer.precision=32", "trainer.log_every_n_steps=1", "logger.curves=false",
)  # fmt: skip
MLP = ("model=resmlp", "model.width=16", "model.depth=2")
# With BatchNorm and dropout.
CONVNET = (
    "model=wrn_preact", "model.depth=10", "model.width=1", "model.dropout=0.3",
    "data.image_size=8", "data.augment.crop_padding=2",
)  # fmt: skip
TRUST = "trust_code=true"


def train(directory, *overrides):
    return run(compose(*TINY, *overrides), directory)


def resume(directory, *overrides):
    return run(compose(f"resume={directory}", *overrides))


def interrupt(directory, *overrides, steps="[3]"):
    """Train until a signal stops the run in the first of these steps."""
    with pytest.raises(Interrupted):
        train(directory, *overrides, *probe("Signal", steps=steps))
    return directory


def struck_like_calm(folder, *recipe, steps="[7]"):
    """Return a calm run, after checking that one stopped in each of these steps ends like it."""
    calm = train(folder / "calm", *recipe)
    struck = interrupt(folder / "struck", *recipe, steps=steps)
    for _ in range(steps.count(",")):
        with pytest.raises(Interrupted):
            resume(struck, TRUST)
    assert differences(resume(struck, TRUST).path, calm.path) == []
    return calm


def probe(name, /, **arguments):
    """Overrides that add one of the callbacks of tests/probes.py."""
    settings = {"_target_": f"tests.probes.{name}"} | arguments
    return [f"trainer.callbacks.{name}.{key}={value}" for key, value in settings.items()]


def own(setting, target, /, **arguments):
    """Overrides that put a target, by default one of tests/ideas.py, into a seam."""
    settings = {"_target_": target if "." in target else f"tests.ideas.{target}"} | arguments
    return [f"{setting}.{key}={value}" for key, value in settings.items()]


def command(module, *arguments, env=None, cwd=ROOT, fresh=False, stdout=None):
    """A module, or -c and a program, in a process of its own; if `fresh`, in a new interpreter."""
    words, env = [module, *map(str, arguments)], os.environ | (env or {})
    if not fresh and sys.platform == "linux":
        from tests.warm import run_warm

        return run_warm(words, cwd, env, stdout, timeout=400)
    line = [sys.executable, *([] if module == "-c" else ["-m"]), *words]
    outputs = {"stdout": stdout or subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.run(line, text=True, cwd=cwd, env=env, timeout=400, **outputs)


@contextmanager
def pipe_without_reader():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


def in_process(module, *arguments):
    """A command's main(), which spares starting Python."""
    with patch.object(sys, "argv", [module, *map(str, arguments)]):
        import_module(module).main()


def checkpoint_of(directory, name="last"):
    return torch.load(Path(directory, "checkpoints", f"{name}.ckpt"), "cpu", weights_only=True)


def weights_of(directory, buffers=True):
    state = checkpoint_of(directory)["state_dict"]
    return {k: v for k, v in state.items() if buffers or k.endswith(("weight", "bias"))}


def largest_gap(first, second):
    assert first.keys() == second.keys()
    assert all(tensor.isfinite().all() for tensor in (*first.values(), *second.values()))
    return max((first[key].double() - second[key].double()).abs().max().item() for key in first)


def plan_for(*overrides, images=1000):
    config = compose("data=shapes", "data.val_size=0", "trainer.accelerator=cpu", *overrides)
    held_out = validation_size(config.data, images)
    check_settings(config, hardware := resolve_hardware(config.trainer))
    return make_plan(config, hardware, images - held_out, held_out, 100)


def snapshot(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}
