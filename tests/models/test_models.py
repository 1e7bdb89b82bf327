import copy

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional

from cifar_lab import fit
from cifar_lab.config.loading.compose import ConfigLoader, compose
from cifar_lab.config.targets.networks import build_network
from cifar_lab.data.load import load_dataset
from cifar_lab.errors import CifarLabError
from cifar_lab.inference.onnx import export_onnx
from cifar_lab.models.checkpointing import enable_checkpointing
from cifar_lab.models.layers import global_max
from cifar_lab.models.speednet import SpeedNet
from cifar_lab.runs.scoring import augmented_logits
from tests.helpers import TINY, train

SLIM = ["model.depth=10", "model.width=1"]
# name: (parameters, overrides that keep the rest of the test quick)
MODELS = {
    "simple_cnn": (1_276_682, []),
    "layer10_cnn": (1_925_258, []),
    "wrn": (36_491_530, SLIM),
    "resmlp": (2_105_098, ["model.depth=2"]),
    "wrn_preact": (36_479_194, [*SLIM, "model.dropout=0.3"]),
    "resnet20": (269_722, []),
    "resnet56": (853_018, ["model.depth=8"]),
    "resnet18": (11_173_962, []),
    "resnet9": (6_573_120, []),
    "vgg16": (14_728_266, []),
    "speednet": (1_972_768, ["model.widths=[8,16,16]"]),
    "vit": (545_930, ["model.depth=2", "model.width=16"]),
}
ONE_STEP = (
    "trainer.max_steps=1", "data.batch_size=4", "data.val_size=0", "data.test_size=5",
    "optimizer=sgd", "optimizer.lr=0.001", "scheduler=constant",
)  # fmt: skip


def build(*overrides):
    model = compose(*overrides).model
    torch.manual_seed(0)
    return build_network(model.target, model.arguments, 10)


def test_tied_maxima_share_their_gradient_as_in_the_recorded_runs():
    features = torch.tensor([[[[2.0, 2.0], [1.0, 0.0]]]], requires_grad=True)
    global_max(features).sum().backward()
    assert features.grad.flatten().tolist() == [0.5, 0.5, 0, 0]


def test_every_model_is_listed():
    assert sorted([*MODELS, "timm"]) == ConfigLoader().choices_of("model")


@pytest.mark.parametrize("name", MODELS)
def test_size_and_checkpointing(name):
    parameters, smaller = MODELS[name]
    with torch.device("meta"):
        assert sum(p.numel() for p in build(f"model={name}").parameters()) == parameters

    plain = build(f"model={name}", *smaller)
    checkpointed = copy.deepcopy(plain)
    assert enable_checkpointing(checkpointed, torch.randn(2, 3, 32, 32)) >= 2
    for network in (plain, checkpointed):
        torch.manual_seed(1)
        functional.cross_entropy(network(torch.randn(2, 3, 32, 32)), torch.arange(2)).backward()
    assert list(plain.state_dict()) == list(checkpointed.state_dict())
    assert all(map(torch.equal, plain.buffers(), checkpointed.buffers()))
    pairs = zip(plain.parameters(), checkpointed.parameters(), strict=True)
    assert all(torch.equal(own.grad, other.grad) for own, other in pairs if own.requires_grad)


@pytest.mark.parametrize(
    "name",
    [name if name == "resmlp" else pytest.param(name, marks=pytest.mark.slow) for name in MODELS],
)
def test_training_and_export(tmp_path, name):
    overrides = [f"model={name}", *MODELS[name][1]]
    done = train(tmp_path, *overrides, *ONE_STEP)
    model = done.load_model()
    last_layer = [list(network.parameters())[-1] for network in (model, build(*overrides))]
    assert 0 < (last_layer[0] - last_layer[1]).abs().max() < 0.1

    export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (logits,) = session.run(None, {"images": load_dataset(model.config.data).test.images})
    np.testing.assert_allclose(logits, done.predictions.logits, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "definition",
    [
        "_target_: tests.probes.Small\nhidden: 4",
        "_target_: tests.probes.Viewing",
        "_target_: torchvision.models.MobileNetV2\ninverted_residual_setting: [[2, 8, 2, 2]]\n"
        "gradient_checkpointing: true",
        "_target_: timm.create_model\nmodel_name: test_resnet\ngradient_checkpointing: true",
    ],
)
def test_a_model_from_the_users_own_folder(tmp_path, definition):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "mine.yaml").write_text(f"name: mine\n{definition}\n")
    done = fit(*TINY, *ONE_STEP, "model=mine", f"hydra.run.dir={tmp_path}/run", config_dir=tmp_path)
    with pytest.raises(CifarLabError, match="--trust-code"):
        done.load_model()
    assert done.load_model(trust_code=True)(torch.zeros(2, 32, 32, 3)).shape == (2, 10)


def test_the_stem_whitens_patches():
    torch.manual_seed(0)
    images = functional.avg_pool2d(torch.randn(200, 3, 33, 33), 2, stride=1) * 4
    network = SpeedNet(widths=[8, 8, 8])
    network.initialize_from_data(images)
    responses = network.whiten(images).transpose(0, 1).flatten(1)
    torch.testing.assert_close(responses[:12].cov(), torch.eye(12), atol=0.03, rtol=0)
    assert torch.equal(responses[12:], -responses[:12])


def test_without_whitening_the_stem_stays_as_it_began():
    network = SpeedNet(widths=[8, 8, 8], whitening=False)
    before = network.whiten.weight.clone()
    network.initialize_from_data(torch.randn(20, 3, 32, 32))
    assert torch.equal(network.whiten.weight, before)


def test_views():
    torch.manual_seed(0)
    images, weights = torch.randn(40, 3, 32, 32), torch.randn(3072, 10) / 20

    def network(batch):
        return batch.flatten(1) @ weights

    def views(kind, margin=0.5):
        return augmented_logits(network, images, network(images), kind, margin)

    padded = functional.pad(images, (1,) * 4, mode="reflect")
    crops = [images, images, padded[..., :32, :32], padded[..., 2:, 2:]]
    six = sum(network(crop) + network(crop.flip(3)) for crop in crops) / 8
    torch.testing.assert_close(views("six"), six)
    torch.testing.assert_close(views("mirror"), (network(images) + network(images.flip(3))) / 2)
    first, second = network(images).softmax(1).sort(descending=True).values[:, :2].T
    uncertain = first - second < 0.5
    assert 0 < uncertain.sum() < 40
    expected = torch.where(uncertain[:, None], six, network(images))
    torch.testing.assert_close(views("adaptive"), expected)
