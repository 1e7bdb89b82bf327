"""The code and the commands of docs/methods.md, run as they stand but on a few images."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from benchmarks.methods import SECTIONS, commands_of, files_of, write_files
from cifar_lab import Classifier, ImageDataModule, compose
from cifar_lab.runs import compare, load_run, load_runs
from tests.helpers import MLP, TINY, checkpoint_of, in_process, largest_gap, weights_of

SMALL = (*TINY, "data.train_size=80", "data.val_size=0", "data.test_size=10")
NARROW = ("model.widths=[24,24,24]", "data.augment.resolutions=[32]", "trainer.winograd=false")


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # as `python -m` does
    return lambda title: write_files(title, tmp_path)


def follow(title, *small):
    for first, *words in commands_of(title):
        words = [word.replace("seed=1,2,3", "seed=1") for word in words]
        if first == "-m":
            in_process(*words, *((*SMALL, *small) if words[0] == "cifar_lab.train" else ()))
        else:
            runpy.run_path(first)


@pytest.mark.parametrize("title", SECTIONS)
def test_a_method_is_short_and_uses_the_public_names_alone(title):
    text = "".join(files_of(title).values())
    assert 0 < len(text.splitlines()) <= 30
    assert not re.search(r"cifar_lab\.(?!runs )\w|\._(?!target_)[a-z]", text)


@pytest.mark.slow
def test_adversarial_training_is_scored_beside_its_control(write):
    write(title := "Adversarial training")
    follow(title, *NARROW)
    table = load_runs("outputs/adversarial")
    assert (len(table), table["attack/accuracy"].notna().all()) == (2, True)
    first, second = map(weights_of, table["path"])
    assert largest_gap(first, second) > 0
    assert {int(v) for k, v in (*first.items(), *second.items()) if k.endswith("tracked")} == {6}


def test_the_pages_attack_stays_within_its_ball_and_raises_the_loss(write):
    write("Adversarial training")
    config = compose(*SMALL, "model=resmlp", "model.width=16", "model.depth=2")
    data = ImageDataModule.from_config(config)
    model = runpy.run_path("adversarial.py")["Adversarial"].from_config(config, data)
    batch, seen = data.first_batch(24), []
    model.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    loss, _ = model.compute_step(batch)
    assert (batch.pixels_of(seen[-1]) - batch.pixels).abs().max() == pytest.approx(8 / 255, 1e-4)
    assert loss > model.compute_loss(model(seen[0]), batch) + 0.1
    assert loss > Classifier.compute_step(model, batch)[0] + 0.1


@pytest.mark.slow
def test_a_ticket_has_its_own_seeds_mask_and_early_weights(write, capsys):
    write(title := "A lottery ticket")
    text = SECTIONS[title].replace("\\\n", "").replace("500", "2").replace("0,1,2", "0,1")
    dense, tickets, report = map(shlex.split, re.findall(r"^python -m (.*)", text, re.MULTILINE))
    small = (*SMALL, *MLP, "trainer.max_steps=4")
    in_process(*dense, *small)
    in_process(*tickets, *small, "module.sparsity=0.9", "trainer.save_at_steps=[0]")
    in_process(*report)
    in_process(*tickets, *small, "module.sparsity=0.5", "trainer.save_at_steps=[0]")
    in_process(*report[:2], "--x", "sparsity", "--figures", "plots")
    assert re.search(r"by sparsity:\n\n.* 0 +0\.5 +0\.9\n(.+\n){3}\n", capsys.readouterr().out)
    assert Path("plots/metric_over.pdf").exists()

    runs = load_runs("outputs/ticket/sparse")
    assert list(compare(runs).table["n"]) == [2] * 4
    for run in map(load_run, runs["path"]):
        settings, start = run.config["module"], checkpoint_of(run.path, "step-0")["state_dict"]
        assert run.summary["sparsity"] == pytest.approx(settings["sparsity"], abs=1e-4)
        (parent,) = Path("outputs/ticket/dense").glob(f"seed-{run.config['seed']}_*")
        early, final = (checkpoint_of(parent, name)["state_dict"] for name in ("step-2", "last"))
        keys = [key.removesuffix("_mask") for key in start if key.endswith("_mask")]
        sizes = torch.cat([final[key].abs().flatten() for key in keys])
        kept = torch.cat([start[f"{key}_mask"].flatten() for key in keys]).bool()
        assert sizes[kept].min() >= sizes[~kept].max()
        for key in keys:
            assert torch.equal(start[f"{key}_orig"], early[key]) == settings["rewind"]


@pytest.mark.slow
def test_simclr_is_probed_beside_a_random_network(write):
    write(title := "SimCLR with a linear probe")
    follow(title, "trainer.winograd=false")
    assert load_run("outputs/simclr").summary["test_accuracy"] is None
    probes = load_runs("outputs/probes")
    assert (len(probes), probes["test_accuracy"].notna().all()) == (2, True)
    for path, source in zip(probes["path"], probes["init_from"], strict=True):
        probe, trained = (
            {k: v for k, v in weights_of(p).items() if ".blocks." in k} for p in (path, source)
        )
        assert largest_gap(probe, trained) == 0
        assert checkpoint_of(path)["state_dict"]["network.head.weight"].shape == (10, 64)
    config = compose(*SMALL, "model=resnet20", "model.depth=8")
    start = Classifier.from_config(config, ImageDataModule.from_config(config)).state_dict()
    stem = "network.blocks.0.0.weight"
    gaps = [
        (weights_of(f"outputs/{n}")[stem] - start[stem]).abs().max() for n in ("random", "simclr")
    ]
    assert gaps[0] < 1e-9 < 1e-4 < gaps[1]


def test_the_pages_contrastive_loss_is_the_papers(write):
    write("SimCLR with a linear probe")
    network = nn.Sequential(nn.Flatten())
    network.head = nn.Linear(3072, 10)
    model = runpy.run_path("simclr.py")["SimCLR"](network)
    config = compose(*SMALL, "data.views.second.cutout=8")
    batch = ImageDataModule.from_config(config).first_batch(3)
    points, terms = [*network(batch.images), *network(batch.views["second"])], []
    for i, point in enumerate(points):
        scores = [(functional.cosine_similarity(point, other, 0) / 0.5).exp() for other in points]
        terms.append(-(scores[(i + 3) % 6] / (sum(scores) - scores[i])).log())
    torch.testing.assert_close(model.compute_step(batch)[0], sum(terms) / 6)


@pytest.mark.slow
def test_the_most_forgotten_images_are_trained_on_beside_random_ones(write):
    write(title := "Pruning the data by forgetting events")
    follow(title, *NARROW, "trainer.max_epochs=4")
    events = {}
    for index, row in load_run("outputs/recorded").examples["correct"].iterrows():
        history = "".join(str(int(value)) for value in row.dropna())
        events[index] = history.count("10") if "1" in history else np.inf
    kept = set(np.loadtxt("kept.csv", int, skiprows=1))
    assert len({*events.values()}) > 2
    assert min(events[i] for i in kept) >= max(events[i] for i in events.keys() - kept)
    runs = [load_run(path) for path in load_runs("outputs/pruned_data")["path"]]
    assert [run.summary["data"]["train_images"] for run in runs] == [48, 48]
