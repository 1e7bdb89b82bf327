"""The kernels against torch's convolution in float64."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from cifar_lab.kernels.function import Convolve
from cifar_lab.kernels.layout import best_layout, lay_out
from cifar_lab.kernels.library import has_compiler, suits_this_cpu
from cifar_lab.kernels.matrices import TILES, matrices

pytestmark = pytest.mark.skipif(
    not (suits_this_cpu() and has_compiler()), reason="needs Linux, AVX2 and a C compiler"
)


def relative_error(ours, exact):
    return ((ours - exact).norm() / exact.norm()).item()


def errors(shape, outputs, pool, threads, tile, wanted=(True, True)):
    images = torch.randn(shape, requires_grad=wanted[0])
    weight = torch.randn(outputs, shape[1], 3, 3, requires_grad=wanted[1])
    ours = Convolve.apply(images, weight, lay_out(shape, outputs, pool, threads, tile))
    exact = functional.conv2d(images.double(), weight.double(), padding=1)
    gradient = torch.randn_like(ours)
    if pool:
        windows = functional.unfold(exact.flatten(0, 1)[:, None], 2, stride=2).topk(2, dim=1).values
        # Rounding may decide a near tie either way.
        gradient *= (windows[:, 0] - windows[:, 1] > 0.05).view_as(ours)
        exact = functional.max_pool2d(exact, 2)
    leaves = [leaf for leaf in (images, weight) if leaf.requires_grad]
    gradients = (torch.autograd.grad(out, leaves, gradient.to(out.dtype)) for out in (ours, exact))
    return [relative_error(*pair) for pair in [(ours, exact), *zip(*gradients, strict=True)]]


@pytest.mark.parametrize("tile", TILES)
def test_the_matrices_correlate(tile):
    generator, own = np.random.default_rng(tile), matrices(tile)
    values, taps = generator.normal(size=tile + 2), generator.normal(size=3)
    result = own.output @ ((own.filter @ taps) * (own.input @ values))
    np.testing.assert_allclose(result, np.correlate(values, taps), atol=1e-11)


@pytest.mark.parametrize("pool", [False, True])
@pytest.mark.parametrize("tile", TILES)
def test_outputs_and_gradients_agree_with_torch_at_awkward_sizes(tile, pool):
    torch.manual_seed(tile)
    draw = random.Random(f"{tile} {pool}")
    for _ in range(12):
        height, width = (draw.choice([1 + pool, 2, 3, 5, 7, 8, 13, 16]) for _ in range(2))
        inputs, outputs = (draw.choice([8, 16, 24, 32, 40, 56]) for _ in range(2))
        shape = (draw.choice([1, 2, 3, 7, 19]), inputs, height, width)
        wanted = draw.choice([(True, True), (True, False), (False, True)])
        found = errors(shape, outputs, pool, draw.choice([1, 2, 3]), tile, wanted)
        assert max(found) < (1e-4 if tile == 7 else 1e-5), (shape, outputs)


@pytest.mark.parametrize(("shape", "outputs"), [((5, 264, 4, 4), 520), ((3, 8, 40, 36), 8)])
def test_sums_longer_than_one_panel(shape, outputs):
    assert max(errors(shape, outputs, pool=False, threads=2, tile=2)) < 1e-5


@pytest.mark.parametrize("pool", [False, True])
def test_a_nan_shows_and_stays_in_its_image(pool):
    images, weight = torch.randn(5, 8, 8, 8), torch.randn(8, 8, 3, 3)
    images[3, 0, 4, 4] = torch.nan
    result = Convolve.apply(images, weight, lay_out(images.shape, 8, pool, 1, 4))
    assert result.isnan().flatten(1).any(1).tolist() == [False, False, False, True, False]


def test_results_repeat_bit_for_bit_on_several_threads():
    images, weight = torch.randn(37, 16, 9, 9), torch.randn(24, 16, 3, 3, requires_grad=True)
    layout = lay_out(images.shape, 24, True, 3, 4)
    first, *others = (
        torch.autograd.grad(Convolve.apply(images, weight, layout).square().sum(), weight)[0]
        for _ in range(5)
    )
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("shape", "outputs", "pool"),
    [
        ((64, 3, 32, 32), 32, False),  # channels that fill no vector
        ((64, 32, 32, 32), 10, False),
        ((0, 32, 8, 8), 32, False),
        ((64, 32, 1, 8), 32, True),  # nothing to pool
        ((1, 256, 3, 3), 256, False),  # transforming the filters would take longer
    ],
)
def test_some_calls_are_left_to_torch(shape, outputs, pool):
    assert best_layout((64, 32, 8, 8), 32, pool, 2) is not None
    assert best_layout(shape, outputs, pool, 2) is None
