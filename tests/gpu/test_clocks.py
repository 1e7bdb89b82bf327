"""What counts as training time, what is compiled, and when a run saves."""

import re
import time
from dataclasses import replace

import pytest
import torch
from lightning.pytorch import Trainer

from cifar_lab.config.hardware.accelerators import CPU
from cifar_lab.config.hardware.resolve import resolve_hardware
from cifar_lab.errors import CifarLabError
from cifar_lab.training.callbacks.compiling import Compiling
from cifar_lab.training.module.classifier import Classifier
from tests.helpers import CONVNET, MLP, probe, train

HOUR = 3600


@pytest.fixture
def device(monkeypatch):
    """Each step queues `work(batch)` seconds, which pass only when the host waits for them."""

    def install(work):
        queue, waited = [], []
        real, step = time.perf_counter, Classifier.compute_loss

        def compute_loss(module, logits, batch):
            queue.append(work(batch))
            return step(module, logits, batch)

        def synchronize(_gpus):
            waited.extend(queue)
            queue.clear()

        monkeypatch.setattr(Classifier, "compute_loss", compute_loss)
        monkeypatch.setattr(CPU, "synchronize", synchronize)
        monkeypatch.setattr(time, "perf_counter", lambda: real() + sum(waited))

    return install


def test_training_time_waits_for_the_device(tmp_path, device):
    device(lambda _: HOUR)
    summary = train(tmp_path, *MLP, "trainer.log_every_n_steps=50").summary
    assert round(summary["train_seconds"] / HOUR) == 10
    assert (summary["compile_seconds"], summary["compile_steps"]) == (0, 0)


def test_the_time_left_expects_larger_images_to_take_longer(tmp_path, device, capsys):
    device(lambda batch: HOUR * {8: 1, 32: 8}[batch.images.shape[-1]])
    shown = ("trainer.log_every_n_steps=1", "trainer.enable_progress_bar=true")
    train(tmp_path, *CONVNET, *shown, "data.augment.resolutions=[8,32]", "data.image_size=32")
    hours = re.search(r"step 5/10: .* (\d+) h \d+ min left", capsys.readouterr().out)[1]
    assert 30 <= int(hours) <= 40  # 40 are left, and steps like those so far would take 5


@pytest.fixture
def as_if_compiled(monkeypatch):
    monkeypatch.setattr(Compiling, "on_train_start", lambda *_: None)
    monkeypatch.setattr(
        "cifar_lab.training.run.resolve_hardware",
        lambda trainer: replace(resolve_hardware(trainer), compile=True, winograd=False),
    )


@pytest.mark.usefixtures("as_if_compiled")
def test_a_run_that_only_compiled_has_no_speed(tmp_path, capsys):
    assert train(tmp_path, *MLP, "trainer.max_steps=1").summary["images_per_second"] is None
    assert "images/s" not in capsys.readouterr().out


@pytest.mark.usefixtures("as_if_compiled")
def test_the_first_step_at_each_resolution_is_timed_apart(tmp_path, device):
    device(lambda batch: HOUR * (100 if batch.place.step in (0, 3, 8) else 1))
    summary = train(
        tmp_path, *CONVNET, "data.augment.resolutions=[8,9,8,10]", "data.image_size=10"
    ).summary
    hours = [round(summary[f"{part}_seconds"] / HOUR) for part in ("compile", "train")]
    assert (hours, summary["compile_steps"]) == ([300, 7], 3)
    assert summary["images_per_second"] == pytest.approx(24 / HOUR, rel=0.01)


@pytest.mark.parametrize(("seconds", "saved"), [(-1, [20]), (3, [5, 10, 15, 20])])
def test_an_epoch_is_saved_only_once_there_is_time_to_lose(
    tmp_path, device, monkeypatch, seconds, saved
):
    steps, save = [], Trainer.save_checkpoint
    monkeypatch.setattr(
        Trainer,
        "save_checkpoint",
        lambda self, *args, **kwargs: (steps.append(self.global_step), save(self, *args, **kwargs)),
    )
    device(lambda _: seconds)  # a clock that runs backwards is quick on any machine
    train(tmp_path, *MLP, "trainer.max_epochs=4", "data.val_size=0", "data.train_size=120")
    assert steps == saved


@pytest.fixture
def graphs():
    """Those that the compiler is given, which then run as they are."""
    found = []
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=lambda g, _: (found.append(g), g.forward)[1]):
        yield found
    torch.compiler.reset()


@pytest.mark.slow
def test_gpu94_compiles_one_whole_static_graph_for_each_resolution(tmp_path, graphs):
    recipe = ("+experiment=gpu94", "model.widths=[8,8,8]", "average.decay=0")
    with torch._dynamo.config.patch(recompile_limit=1):
        for seed in range(2):
            train(tmp_path / str(seed), *recipe, "trainer.compile=true", f"seed={seed}")
    shapes = []
    for graph in graphs:
        inputs = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        assert all(type(size) is int for tensor in inputs for size in tensor.shape)
        shapes += [tuple(t.shape) for t in inputs if t.dim() == 4 and t.shape[-1] > 3]
    assert shapes == [(24, 3, side, side) for side in (24, 28, 32)]
    assert len(graphs) == 3


@pytest.mark.slow
@pytest.mark.usefixtures("graphs")
def test_a_compiled_run_that_breaks_at_once_suspects_the_compiler(tmp_path):
    with pytest.raises(
        CifarLabError, match=r"suspect the compiler \(try trainer.compile=false\)\.$"
    ):
        train(tmp_path, *MLP, "trainer.compile=true", *probe("Poison", step=2, what="gradient"))
