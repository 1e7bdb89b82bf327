"""A network trains the same with what cifar_lab does to it as without."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

from cifar_lab import compose
from cifar_lab.config.targets.networks import build_network
from cifar_lab.errors import CifarLabError
from cifar_lab.inference.evaluation import evaluate
from cifar_lab.inference.onnx import export_onnx
from cifar_lab.kernels.modules import use_winograd
from cifar_lab.models.checkpointing import enable_checkpointing
from cifar_lab.models.measures import flops_per_image, held_per_image
from cifar_lab.training.module.first_weights import new_network, noise_images
from tests.helpers import (
    CONVNET,
    TRUST,
    interrupt,
    largest_gap,
    own,
    resume,
    train,
    weights_of,
)
from tests.models import unusual

BRIEF = ("optimizer=sgd", "optimizer.lr=0.05", "trainer.max_steps=3", "data.val_size=0")
BRIEF += ("data.batch_size=12", "data.train_size=36", "data.test_size=8")
IN_GROUPS = (*BRIEF, "model.norm_batch=6", "evaluation.tta=mirror")
CHECKPOINTING = "model.gradient_checkpointing=true"
HABITS = ["WithMethod", "spectral", "old_spectral", "old_weight_norm", "patched", "overwriting"]
HABITS += ["lazy", "moody", "Listed", "Mapped"]
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*performance drop")


def network(name, **arguments):
    return own("model", f"tests.models.unusual.{name}", **arguments)


@pytest.mark.parametrize("name", HABITS)
def test_checkpointing_averaging_and_the_kernels_change_nothing(tmp_path, name):
    def trained(folder, *settings):
        done = train(tmp_path / folder, *network(name), *BRIEF, *settings)
        return {k: v for k, v in weights_of(done.path).items() if k.startswith("network.")}

    with_kernels = trained("kernels")
    assert largest_gap(trained("all", CHECKPOINTING, "average.decay=0.9"), with_kernels) == 0
    assert largest_gap(trained("plain", "trainer.winograd=false"), with_kernels) < 1e-4


def test_a_lazy_network_resumes_and_reloads(tmp_path):
    whole = train(tmp_path / "whole", *network("lazy"), *BRIEF)
    interrupt(tmp_path / "cut", *network("lazy"), *BRIEF, steps="[2]")
    cut = resume(tmp_path / "cut", TRUST)
    assert largest_gap(weights_of(whole.path), weights_of(cut.path)) == 0
    assert np.array_equal(
        evaluate(cut.load_model(trust_code=True)).logits, whole.predictions.logits
    )


def test_a_changed_network_keeps_its_classes_also_in_a_copy():
    changed, images = unusual.WithMethod(), torch.randn(4, 3, 32, 32)
    before = [type(module) for module in changed.modules()]
    held = held_per_image(changed, images).total
    assert enable_checkpointing(changed, images) == 3
    use_winograd(changed)
    torch.save(changed, file := io.BytesIO())
    file.seek(0)
    for each in (changed, copy.deepcopy(changed), torch.load(file, weights_only=False)):
        assert all(map(isinstance, each.modules(), before))
        assert held_per_image(each, images).total != held
        loss = each(images).sum()
        first = torch.autograd.grad(loss, each[0][1].weight, retain_graph=True)
        assert torch.equal(*first, *torch.autograd.grad(loss, each[0][1].weight))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"), *network("Listed"), *IN_GROUPS)


@pytest.mark.parametrize("form", unusual.FORMS)
def test_it_trains_on_the_logits_and_a_loss_can_reach_the_rest(tmp_path, plain, form):
    recipe = IN_GROUPS
    telling = train(tmp_path / "telling", *network("Telling", form=form), *recipe)
    assert np.array_equal(telling.predictions.logits_tta, plain.predictions.logits_tta)
    assert telling.load_model(trust_code=True)(torch.zeros(2, 32, 32, 3)).shape == (2, 10)
    recipe += (*network("Telling", form=form), "module._target_=tests.models.unusual.SmallFeatures")
    chunks = train(tmp_path / "dp", *recipe, "trainer.strategy=dp", "trainer.devices=2")
    assert chunks.metrics["train/loss"][0] > plain.metrics["train/loss"][0] + 0.001


def timm(architecture):
    return ["model=timm", f"model.architecture={architecture}", "model.pretrained=false"]


def torchvision(name, **arguments):
    return own("model", f"torchvision.models.{name}", **arguments)


TINY_VIT = {"patch_size": 8, "num_layers": 1, "num_heads": 2, "hidden_dim": 8, "mlp_dim": 8}
TINY_SWIN = {"patch_size": "[4,4]", "embed_dim": 8, "depths": "[2]", "num_heads": "[2]"}
TINY_DENSE = {"growth_rate": 4, "block_config": "[2,2]", "num_init_features": 8, "drop_rate": 0.1}
FAMILIES = {
    "googlenet": torchvision("googlenet", init_weights=False),
    "squeezenet": torchvision("squeezenet1_1"),
    "densenet": torchvision("DenseNet", **TINY_DENSE),
    "mobilenet": torchvision("MobileNetV2", inverted_residual_setting="[[2,8,2,2]]"),
    "shufflenet": torchvision(
        "ShuffleNetV2", stages_repeats="[2,1,1]", stages_out_channels="[4,8,8,8,8]"
    ),
    "vit": torchvision("VisionTransformer", **TINY_VIT),
    "swin": torchvision("SwinTransformer", **TINY_SWIN, window_size="[4,4]"),
    **{
        f"timm's {name}": timm(f"test_{name}")
        for name in ("resnet", "efficientnet", "convnext", "nfnet", "vit")
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_published_family_trains_reloads_and_exports(tmp_path, family):
    recipe = (*FAMILIES[family], *BRIEF, "trainer.max_steps=1", "data.batch_size=4")
    recipe += ("data.test_size=3", "scheduler=constant", "optimizer.lr=0.001")
    plain, done = train(tmp_path / "plain", *recipe), train(tmp_path / "on", *recipe, CHECKPOINTING)
    assert largest_gap(weights_of(plain.path), weights_of(done.path)) == 0
    assert done.summary["activation_bytes"] < plain.summary["activation_bytes"]
    model = done.load_model(trust_code="timm" not in family)
    assert export_onnx(model, tmp_path / "model.onnx") < 1e-3
    assert np.array_equal(evaluate(model).logits, done.predictions.logits)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            "model._target_=timm.create_model model.model_name=vit_tiny_patch16_224 model.depth=1",
            "Set data.image_size",
        ),
        ("model=timm model.architecture=resnet18.a1_in1", "Did you mean resnet18.a1_in1k"),
        ("model=timm model.architecture=hf-hub:some/where", "timm has no"),
        ("model=wrn model.width=200", "limit of 1,000,000,000 parameters"),
        ("model=wrn model.width=1 model.depth=6000004", "depth has a limit"),
        ("model=resmlp model.width=1 model.depth=2000000000", "20,000 tensors"),
        ("model.freeze=[blocks.9]", "matches no parameter. The network has: blocks.0, "),
        ("model.freeze=[blocks,head]", "Leave some out of model.freeze"),
    ],
)
def test_refusals(tmp_path, overrides, message):
    with pytest.raises(CifarLabError, match=message):
        train(tmp_path / "run", *overrides.split())
    assert not list(tmp_path.iterdir())


def test_a_large_network_is_sized_before_its_memory_is_touched(monkeypatch):
    filled = []
    monkeypatch.setattr(nn.init, "kaiming_uniform_", lambda tensor, **_: filled.append(tensor))
    with pytest.raises(CifarLabError, match="limit"):
        build_network("cifar_lab.models.wrn.WideResNet", {"width": 60}, 10)
    assert 0 < sum(weight.numel() for weight in filled if not weight.is_meta) <= 50_000_000


def test_frozen_layers_keep_their_weights_and_their_statistics(tmp_path):
    recipe = (*CONVNET, "model.freeze=[blocks.0,'blocks.[12]']", "optimizer.weight_decay=0.1")
    done = train(tmp_path, *recipe, "trainer.max_steps=3", "data.test_size=2", CHECKPOINTING)
    before, after = new_network(compose(*recipe), 10).state_dict(), weights_of(done.path)
    still = {key for key in before if torch.equal(before[key], after[f"network.{key}"])}
    assert still == {key for key in before if key.startswith(("blocks.0", "blocks.1", "blocks.2"))}
    assert any("running_mean" in key for key in still)


def test_flops_count_attention_and_leave_the_network_as_it_was():
    config = compose("model=vit")
    vit = new_network(config, 10)
    tokens, width = 64, 128
    block = tokens * (4 + 4) * width**2 + 2 * tokens**2 * width
    by_hand = 2 * (tokens * 48 * width + 4 * block + width * 10)
    assert flops_per_image(vit, noise_images(config, 1)) == by_hand
    assert all(module.training for module in vit.modules())


def test_measuring_a_network_asks_no_more_of_it_than_training_does(tmp_path):
    done = train(tmp_path, *network("Paired"), *BRIEF, "data.test_size=4")
    assert done.summary["activation_bytes"] > 0
