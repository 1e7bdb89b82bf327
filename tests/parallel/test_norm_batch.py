import copy

import pytest
import torch
from torch import nn

from cifar_lab import Classifier
from cifar_lab.errors import CifarLabError
from cifar_lab.kernels.modules import use_winograd
from cifar_lab.models.checkpointing import enable_checkpointing
from cifar_lab.models.norm_groups import NormGroups
from cifar_lab.models.resnet import CifarResNet
from tests.helpers import TRUST, interrupt, largest_gap, plan_for, resume, train, weights_of

RESNET = (
    "model=resnet20", "model.depth=8", "data.image_size=8", "data.augment.crop_padding=2",
    "optimizer=sgd", "optimizer.lr=0.05", "trainer.max_steps=3",
    "data.batch_size=12", "average.decay=0.5", "trainer.precision=64",
    "trainer.limit_val_batches=0", "trainer.limit_test_batches=0",
)  # fmt: skip
GROUPED = (*RESNET, "model.norm_batch=2")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return weights_of(train(tmp_path_factory.mktemp("reference"), *GROUPED).path)


@pytest.mark.parametrize(
    "split",
    [
        "trainer.devices=2 trainer.accumulate_grad_batches=3",
        "trainer.devices=3",
        "trainer.accumulate_grad_batches=2 model.gradient_checkpointing=true",
        "trainer.strategy=dp trainer.devices=3",
    ],
)
def test_every_split_gives_the_same_weights_and_buffers(tmp_path, reference, split):
    train(tmp_path, *GROUPED, *split.split())
    assert largest_gap(weights_of(tmp_path), reference) < 1e-9


def test_a_resume_may_change_the_split(tmp_path, reference):
    interrupt(tmp_path, *GROUPED, steps="[2]")
    resume(tmp_path, TRUST, "trainer.accumulate_grad_batches=6")
    assert largest_gap(weights_of(tmp_path), reference) < 1e-9


def test_one_group_is_plain_batchnorm_and_smaller_ones_are_not(tmp_path, reference):
    plain = weights_of(train(tmp_path / "plain", *RESNET).path)
    whole = weights_of(train(tmp_path / "whole", *RESNET, "model.norm_batch=12").path)
    assert largest_gap(whole, plain) < 1e-9
    assert largest_gap(reference, plain) > 1e-3


def test_the_running_statistics_move_once_by_the_mean_of_the_groups():
    torch.manual_seed(0)
    norm, features, groups = nn.BatchNorm1d(3, momentum=0.25), torch.randn(12, 3), NormGroups(4)
    by_group = features.view(3, 4, 3)
    expected = torch.cat([copy.deepcopy(norm)(group) for group in by_group])
    torch.testing.assert_close(groups.run(norm, features), expected)
    groups.finish_step(norm, lambda own: own)
    torch.testing.assert_close(norm.running_mean, features.mean(0) / 4)
    torch.testing.assert_close(norm.running_var, 0.75 + by_group.var(1).mean(0) / 4)
    assert norm.num_batches_tracked == 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("trainer.accumulate_grad_batches=8", "micro-batch of 16.*model.norm_batch=16"),
        ("trainer.strategy=cpu-multiprocess trainer.devices=2", "Use trainer.strategy=ddp"),
    ],
)
def test_a_split_that_would_break_a_group_is_refused(settings, words):
    with pytest.raises(CifarLabError, match=words):
        plan_for("model.norm_batch=32", *settings.split())


class Direct(Classifier):
    def forward(self, images):
        return self.network(images)


class Both(Classifier):
    def __init__(self, network, way, **kwargs):
        super().__init__(network, **kwargs)
        self.way = way

    def compute_loss(self, logits, batch):
        ways = {
            "self": self,
            "network": self.network,
            "part": self.network.forward,  # like any part, it goes round the hooks
            "copy": copy.deepcopy(self.network),
        }
        second = ways[self.way if self.global_step else "self"](batch.images)
        return super().compute_loss(logits, batch) + second.mean()


@pytest.mark.parametrize(
    "module", ["Direct", "Both module.way=network", "Both module.way=part", "Both module.way=copy"]
)
def test_a_module_that_goes_round_the_groups_is_refused(tmp_path, module):
    with pytest.raises(CifarLabError, match="norm_batch has no effect"):
        train(tmp_path, *GROUPED, *f"module._target_={__name__}.{module}".split())


def test_a_second_pass_through_the_module_is_in_groups_too(tmp_path):
    twice = (*GROUPED, f"module._target_={__name__}.Both", "module.way=self", "trainer.max_steps=2")
    whole = train(tmp_path / "whole", *twice)
    split = train(tmp_path / "split", *twice, "trainer.accumulate_grad_batches=2")
    assert largest_gap(weights_of(whole.path), weights_of(split.path)) < 1e-9


def test_outside_a_trainer_the_running_statistics_still_move():
    model = Classifier(nn.BatchNorm1d(1, momentum=0.5), norm_batch=2)
    model(torch.full((4, 1), 2.0))
    assert model.network.running_mean == 1


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "their fallback"])
def test_one_pass_through_the_kernels_is_a_pass_for_each_group(dtype, checkpointing):
    torch.manual_seed(0)
    exact, images = CifarResNet(depth=8).double(), torch.randn(6, 3, 8, 8)
    quick = copy.deepcopy(exact).to(dtype, memory_format=torch.channels_last)
    use_winograd(quick)
    if checkpointing:
        enable_checkpointing(quick, images.to(dtype))
    passes, results = [], []
    for network, own in ((exact, images.double()), (quick, images.to(dtype))):
        network.head.register_forward_hook(lambda *_: passes.append(True))
        groups = NormGroups(2)
        groups.run(network, own).sin().sum().backward()
        groups.finish_step(network, lambda mean: mean)
        tensors = (*(p.grad for p in network.parameters()), *network.buffers())
        results.append([tensor.double() for tensor in tensors])
    assert len(passes) == 3 + 1
    torch.testing.assert_close(*results, atol=2e-3, rtol=1e-3)
