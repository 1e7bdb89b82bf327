import copy

import pytest
import torch
from torch import nn

from cifar_lab.config.schema.optim import GroupConfig, OptimizerConfig
from cifar_lab.optim.muon import orthogonalize
from cifar_lab.optim.optimizers import build_optimizer
from cifar_lab.optim.state import load_across_hardware
from cifar_lab.training.module.optimization import update_average


def network(memory_format=torch.channels_last):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2))
    return layers.to(memory_format=memory_format)


def descend(model, optimizer, steps=4):
    for step in range(steps):
        images = torch.randn(5, 3, 4, 4, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(images).square().mean().backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        ("sgd", torch.optim.SGD, {"momentum": 0.0}),
        ("adam", torch.optim.Adam, {}),
        ("adamw", torch.optim.AdamW, {}),
    ],
)
def test_updates_equal_torchs_own(name, kind, settings, fused):
    settings = settings | {"lr": 0.01, "weight_decay": 0.1}
    ours, theirs = network(), network()
    optimizer = build_optimizer(
        ours.parameters(), OptimizerConfig(name=name, **settings), fused=fused
    )
    expected = descend(theirs, kind(theirs.parameters(), **settings))
    torch.testing.assert_close(descend(ours, optimizer), expected)


def test_groups_have_their_own_scaled_rates_and_decay():
    config = OptimizerConfig(lr=0.1, weight_decay=0.5, biases=GroupConfig(lr=3, weight_decay=0))
    groups = build_optimizer(network().parameters(), config, lr_scale=2).param_groups
    found = {g["name"]: (g["lr"], g["weight_decay"], len(g["params"])) for g in groups}
    assert found == {"filters": (0.2, 0.5, 1), "matrices": (0.2, 0.5, 1), "biases": (6, 0, 2)}


def test_state_survives_a_change_of_memory_format_and_fusing():
    old = network(torch.contiguous_format)
    old_optimizer = build_optimizer(old.parameters(), OptimizerConfig(), fused=False)
    new = network()
    new.load_state_dict(descend(old, old_optimizer))
    new_optimizer = build_optimizer(new.parameters(), OptimizerConfig(), fused=True)
    load_across_hardware(new_optimizer)
    new_optimizer.load_state_dict(copy.deepcopy(old_optimizer.state_dict()))
    assert new_optimizer.param_groups[0]["fused"]
    torch.testing.assert_close(descend(new, new_optimizer), descend(old, old_optimizer))


@pytest.mark.parametrize("shape", [(8, 27), (27, 8)])
def test_orthogonalizing_is_the_quintic_applied_to_the_singular_values(shape):
    matrix = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(
        orthogonalize([matrix], 3, torch.float64)[0],
        left @ values.diag() @ right,
        atol=1e-5,
        rtol=0,
    )
    assert 0.6 < values.min() <= values.max() < 1.3


@pytest.mark.parametrize("iterations", [1, 3, 5, 7])
@pytest.mark.parametrize("by_onednn", [False, True][: 1 + torch.backends.mkldnn.is_available()])
def test_orthogonalizing_keeps_its_accuracy_on_a_steep_spectrum(iterations, by_onednn, monkeypatch):
    monkeypatch.setattr("cifar_lab.optim.muon._is_amds_avx512", lambda: by_onednn)
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(64, 576).double(), full_matrices=False)
    values = torch.logspace(0, -6, 64).double()
    matrix, values = (left * values @ right).float(), values / values.norm()
    for _ in range(iterations):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    expected = (left * values @ right).float()
    (found,) = orthogonalize([matrix], iterations, torch.float32)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format])
def test_filters_of_several_shapes_are_orthogonalised_as_each_alone(dtype, error, memory_format):
    torch.manual_seed(0)
    shapes = [(4, 3, 3, 3), (8, 4, 1, 1), (4, 3, 3, 3), (4, 1, 3, 3)]
    filters = [torch.randn(shape).contiguous(memory_format=memory_format) for shape in shapes]
    for tensor, found in zip(filters, orthogonalize(filters, 3, dtype), strict=True):
        (alone,) = orthogonalize([tensor.flatten(1).double()], 3, torch.float64)
        torch.testing.assert_close(found, alone.float().view(tensor.shape), atol=error, rtol=0)


@pytest.mark.parametrize("fused", [False, True])
def test_muon_is_sgd_on_all_but_filters(fused):
    settings = {"lr": 0.01, "momentum": 0.85, "nesterov": True, "weight_decay": 0.1}
    ours, theirs = network(), network()
    for model in (ours, theirs):
        model[0].weight.requires_grad_(False)
    optimizer = build_optimizer(
        ours.parameters(), OptimizerConfig(name="muon", **settings), fused=fused
    )
    expected = descend(theirs, torch.optim.SGD(theirs.parameters(), **settings))
    torch.testing.assert_close(descend(ours, optimizer), expected)


def test_muon_rescales_a_filter_and_steps_along_the_orthogonalised_gradient():
    model = network()
    before = model[0].weight.detach().clone()
    descend(
        model, build_optimizer(model.parameters(), OptimizerConfig(name="muon", lr=0.1)), steps=1
    )
    direction = orthogonalize([model[0].weight.grad.flatten(1)], 3, torch.float32)[0].view_as(
        before
    )
    torch.testing.assert_close(model[0].weight, before * 2 / before.norm() - 0.1 * direction)


def test_the_average_moves_tied_weights_once_and_copies_counters():
    layer = nn.Linear(2, 2)
    model = nn.Sequential(layer, nn.BatchNorm1d(2), layer)
    average = copy.deepcopy(model).requires_grad_(False)
    nn.init.zeros_(average[0].weight)
    model(torch.randn(3, 2))
    update_average(average, model, decay=0.75, step=100)
    torch.testing.assert_close(average[0].weight, layer.weight / 4)
    assert average[1].num_batches_tracked == 1
