"""The built-in scorers and the unit-range model, each against an independent reference."""

import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torchmetrics.functional import classification

from cifar_lab.errors import CifarLabError
from cifar_lab.inference.scorers import ood, pgd, temperature


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def plain_attack(model, images, labels, epsilon, steps, restarts, size):
    holds = model(images).argmax(1) == labels
    for _ in range(restarts):
        point = (images + epsilon * (2 * torch.rand_like(images) - 1)).clamp(0, 1)
        for _ in range(steps):
            holds &= model(point).argmax(1) == labels
            point.requires_grad_()
            cross_entropy(model(point), labels).backward()
            moved = point.detach() + size * point.grad.sign()
            point = (images + (moved - images).clamp(-epsilon, epsilon)).clamp(0, 1)
        holds &= model(point).argmax(1) == labels
    return holds.double().mean().item()


def test_pgd_finds_the_known_optimum_of_a_linear_model():
    model = nn.Sequential(nn.Flatten(), layer := nn.Linear(48, 2)).requires_grad_(False)
    images = torch.rand(500, 3, 4, 4).mul(2).sub(0.5).clamp(0, 1)  # many pixels lie on the bounds
    labels = model(images).argmax(1)
    labels[:50] = 1 - labels[:50]
    towards = (layer.weight[1 - labels] - layer.weight[labels]).sign().view_as(images)
    worst = (images + 8 / 255 * towards).clamp(0, 1)
    exact = (model(worst).argmax(1) == labels).double().mean().item()
    assert 0.2 < exact < 0.8
    assert pgd(model, images, labels) == {"accuracy": exact, "clean_accuracy": 0.9}
    assert pgd(model, images, labels, steps=2)["accuracy"] == exact
    assert pgd(model, images, labels, epsilon=0)["accuracy"] == 0.9


def test_pgd_agrees_with_a_plain_loop_and_gains_from_restarts():
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 64), nn.ReLU(), nn.Linear(64, 5)).double()
    images = torch.rand(300, 3, 4, 4, dtype=torch.float64)
    model.batch_size = 7
    labels, found = model.requires_grad_(False)(images).argmax(1), []
    for restarts in (1, 5):
        torch.manual_seed(1)
        expected = plain_attack(model, images, labels, 0.05, 3, restarts, 0.01)
        torch.manual_seed(1)
        found.append(pgd(model, images, labels, 0.05, 3, restarts, 0.01)["accuracy"])
        assert found[-1] == expected
    assert 0 < found[1] < found[0] < 1


def test_pgd_refuses_a_model_that_hides_its_gradient():
    images, layer = torch.rand(20, 3, 2, 2), nn.Linear(12, 2)

    def model(pixels):
        return layer(pixels.flatten(1).round())

    with pytest.raises(CifarLabError, match="no gradient"):
        pgd(model, images, model(images).argmax(1))


@pytest.mark.parametrize(("count", "has_ties"), [(200, False), (133, True), (20, False)])
def test_ood_agrees_with_torchmetrics(count, has_ties):
    familiar, foreign = 2 * torch.randn(count, 3).double(), torch.randn(170, 3).double()
    if has_ties:
        familiar, foreign = (x.round().sort().values for x in (familiar, foreign))
        familiar[:, :2] = foreign[:, :2] = 0
    found = ood(nn.Identity(), familiar, None, foreign)
    logits = torch.cat([familiar, foreign])
    is_familiar = (torch.arange(len(logits)) < count).long()
    scores = {"softmax": logits.softmax(1).amax(1), "energy": logits.exp().sum(1).log() / 100}
    for name, score in scores.items():
        false, true, _ = classification.binary_roc(score, is_familiar)
        area = classification.binary_auroc(score, is_familiar)
        assert found[f"{name}_auroc"] == pytest.approx(area.item(), abs=1e-6)
        assert found[f"{name}_fpr95"] == pytest.approx(false[true >= 0.95][0].item(), abs=1e-6)


def test_the_temperature_comes_from_the_validation_images_alone():
    logits = 2 * torch.randn(2, 20_000, 5)
    labels = torch.distributions.Categorical(logits=logits).sample()
    found = temperature(nn.Identity(), logits[0], labels[0], (3 * logits[1], labels[1]))
    assert found["temperature"] == pytest.approx(3, rel=0.02)  # the test images would give 1
    for prefix, divisor in (("", found["temperature"]), ("unscaled_", 1)):
        scaled = logits[0] / divisor
        error = classification.multiclass_calibration_error(scaled, labels[0], 5)
        assert found[f"{prefix}loss"] == pytest.approx(
            cross_entropy(scaled, labels[0]).item(), rel=1e-5
        )
        assert found[f"{prefix}calibration_error"] == pytest.approx(error.item(), abs=1e-4)
    with pytest.raises(CifarLabError, match="every validation image rightly"):
        temperature(nn.Identity(), logits[0], labels[0], (logits[1], logits[1].argmax(1)))
    with pytest.raises(CifarLabError, match="not all finite"):
        temperature(nn.Identity(), logits[0], labels[0], (logits[1] * math.nan, labels[1]))
