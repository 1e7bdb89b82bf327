"""Starting from the weights of one of our runs, of a file from elsewhere, or of timm."""

import argparse
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from cifar_lab import Classifier, ImageDataModule, compose
from cifar_lab.errors import CifarLabError
from cifar_lab.training.module.first_weights import new_network, starting_network
from tests.data import layouts
from tests.helpers import (
    CONVNET,
    TINY,
    TRUST,
    checkpoint_of,
    command,
    interrupt,
    largest_gap,
    own,
    resume,
    train,
    weights_of,
)
from tests.probes import MakesAFolder

CLASSES = tuple("abcdefghij")
STATE = new_network(compose(*CONVNET, "seed=5"), 10).state_dict()
OLD = {"_use_new_zipfile_serialization": False}


def prefixed(prefix, state=STATE):
    return {prefix + key: value for key, value in state.items()}


def started(file, *overrides, classes=CLASSES):
    return starting_network(compose(*CONVNET, f"init_from={file}", *overrides), classes)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (STATE, {}),
        (STATE, OLD),
        ({"net": prefixed("module."), "acc": 60.0, "epoch": 3}, OLD),
        ({"state_dict": prefixed("model._orig_mod."), "best": np.float32(0.5)}, {}),
        ({"args": argparse.Namespace(lr=0.1), "loss": torch.ones(()), "model": STATE}, {}),
        ([STATE, {"state": {0: {"exp_avg": torch.ones(3)}}}], {}),
        ({k: v for k, v in STATE.items() if "num_batches" not in k}, OLD),
    ],
)
def test_the_usual_wrappers_and_prefixes(tmp_path, content, options):
    torch.save(content, tmp_path / "weights.pth", **options)
    start = started(tmp_path / "weights.pth")
    assert largest_gap(start.network.state_dict(), STATE) == 0
    assert f"of {len(STATE)} tensors from {tmp_path}" in start.notices[0]


def test_safetensors_and_what_the_model_has_no_place_for(tmp_path):
    save_file(STATE | {"extra.weight": torch.ones(1)}, tmp_path / "model.safetensors")
    start = started(tmp_path / "model.safetensors")
    assert largest_gap(start.network.state_dict(), STATE) == 0
    assert "no place in the model: extra.weight." in start.notices[1]


def test_a_part_is_loaded_only_when_asked_for_and_never_in_silence(tmp_path):
    torch.save(STATE | {"blocks.0.weight": torch.ones(16, 3, 7, 7)}, file := tmp_path / "w.pt")
    named = r"blocks.0.weight is \(16, 3, 7, 7\) there and \(16, 3, 3, 3\) here"
    with pytest.raises(CifarLabError, match=f"{named}.*init_partial=true"):
        started(file)
    start = started(file, "init_partial=true")
    assert "start afresh: blocks.0.weight" in start.notices[1]
    assert torch.equal(start.network.head.weight, STATE["head.weight"])
    torch.save({"other.weight": torch.ones(1)}, file)
    with pytest.raises(CifarLabError, match="It has other.weight"):
        started(file, "init_partial=true")


@pytest.mark.parametrize("options", [{}, OLD])
def test_a_file_runs_no_code_and_damage_is_named(tmp_path, options):
    torch.save(
        {"state_dict": STATE, "hook": MakesAFolder(tmp_path / "made")},
        file := tmp_path / "w.pt",
        **options,
    )
    with pytest.raises(CifarLabError, match="could run code"):
        started(file)
    assert not (tmp_path / "made").exists()
    torch.save(STATE, file, **options)
    file.write_bytes(file.read_bytes()[:-2000])
    with pytest.raises(CifarLabError, match="is damaged"):
        started(file)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    photos = layouts.folders(folder / "photos", layouts.sample(("x", "y", "z"), train=150))
    run = train(folder / "run", *CONVNET, "data.image_size=16", "trainer.max_steps=2")
    return run, ("data=folder", f"data.root={photos}")


def test_one_of_our_runs_brings_its_architecture_and_normalisation(source, tmp_path, capsys):
    old, photos = source
    copy = shutil.copytree(old.path, tmp_path / "copy")
    recipe = (*photos, f"init_from={copy}", "model.freeze=blocks", "trainer.max_steps=3")
    whole = train(tmp_path / "whole", *recipe)
    assert "the head is new: head.weight, head.bias" in capsys.readouterr().out
    assert whole.config["model"] == old.config["model"] | {"freeze": ["blocks"]}
    assert whole.config["data"]["image_size"] == 16
    records = [checkpoint_of(run.path)["cifar_lab"] for run in (old, whole)]
    assert records[0]["normalization"] == records[1]["normalization"]
    body = [{k: v for k, v in weights_of(r.path).items() if "head" not in k} for r in (old, whole)]
    assert largest_gap(*body) == 0

    interrupt(tmp_path / "cut", *recipe, steps="[1]")
    shutil.rmtree(copy)
    cut = resume(tmp_path / "cut", TRUST)
    assert largest_gap(weights_of(cut.path), weights_of(whole.path)) == 0


def test_the_users_own_choices_come_first(source):
    old, photos = source
    file = f"init_from={old.path}/checkpoints/last.ckpt"
    assert compose(file, "model.dropout=0").model.arguments == {
        "depth": 10,
        "width": 1,
        "dropout": 0,
    }
    assert compose(file, "model=simple_cnn").model.name == "simple_cnn"
    assert compose(file, "+experiment=fast90").model.name == "speednet"
    config = compose(*TINY, *photos, file, "data.image_size=32", "data.mean=[0.1,0.2,0.3]")
    Classifier.from_config(config, data := ImageDataModule.from_config(config))
    assert data.normalization.mean == [0.1, 0.2, 0.3]
    assert data.normalization.std == checkpoint_of(old.path)["cifar_lab"]["normalization"]["std"]
    assert data.sample(1).images.shape == (1, 3, 32, 32)


def test_the_head_is_kept_for_the_same_classes_alone(source):
    old, _ = source
    trained = weights_of(old.path)["network.head.weight"]
    for classes, is_kept in ((tuple(old.summary["data"]["classes"]), True), (CLASSES, False)):
        assert (
            torch.equal(started(old.path, classes=classes).network.head.weight, trained) == is_kept
        )


def test_a_runs_own_network_is_taken_over_only_with_trust(tmp_path):
    old = train(tmp_path, *own("model", "tests.probes.Small"), "trainer.max_steps=1")
    with pytest.raises(CifarLabError, match="trust_code=true"):
        compose(f"init_from={old.path}")
    assert compose(f"init_from={old.path}", TRUST).model.name == "Small"


def test_finetune_starts_from_the_published_weights_and_then_needs_no_network(tmp_path):
    brief = ("data.image_size=32", "data.augment.crop_padding=2", "trainer.max_steps=1")
    try:
        done = train(tmp_path / "run", "+experiment=finetune", *brief, "model.freeze=conv1")
    except CifarLabError as error:
        if "Cannot get timm's" not in str(error):
            raise
        pytest.skip(f"needs timm/resnet18.a1_in1k: {error}")
    import timm

    published = timm.create_model("resnet18.a1_in1k", pretrained=True)
    assert torch.equal(weights_of(done.path)["network.conv1.weight"], published.conv1.weight)
    assert checkpoint_of(done.path)["cifar_lab"]["normalization"]["mean"] == [0.485, 0.456, 0.406]
    assert "resnet18.a1_in1k" in done.summary["outside_data"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    scored = command("cifar_lab.evaluate", done.path, env=offline)
    assert f"{done.summary['test_loss']:.4f}" in scored.stdout, scored.stderr
