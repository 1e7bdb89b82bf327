"""Winograd's kernels against torch's convolution in float64."""

import random

import numpy as np
import pytest
import torch

from cifar_lab.kernels.layout import Shape, best_tile, lay_out
from cifar_lab.kernels.matrices import TILES, matrices, point_count
from cifar_lab.kernels.winograd import convolve, winograd
from tests.kernels.checks import winograd_error

VARIANTS = [(tile, stride) for stride, tiles in TILES.items() for tile in tiles]


@pytest.mark.parametrize(("tile", "stride"), VARIANTS)
def test_the_matrices_correlate(tile, stride):
    generator, own = np.random.default_rng(tile), matrices(tile, stride)
    values, taps = generator.normal(size=point_count(tile, stride)), generator.normal(size=3)
    result = own.output.T @ ((own.filter @ taps) * (own.input @ values))
    np.testing.assert_allclose(result, np.correlate(values, taps)[::stride], atol=1e-11)


@pytest.mark.parametrize(("tile", "stride"), VARIANTS)
def test_outputs_and_gradients_agree_with_torch_at_awkward_sizes(tile, stride, set_threads):
    torch.manual_seed(tile)
    draw = random.Random(f"{tile} {stride}")
    for pool in [False, stride == 1] * 12:
        height, width = (draw.choice([1 + pool, 2, 3, 5, 7, 8, 13, 16, 19]) for _ in range(2))
        inputs, outputs = (draw.choice([8, 16, 24, 32, 40, 56]) for _ in range(2))
        shape = (draw.choice([1, 2, 3, 7, 19]), inputs, height, width)
        wanted = draw.choice([(True, True, True), (True, False, False), (False, True, False)])
        set_threads(draw.choice([1, 2, 3]))
        error = winograd_error(shape, outputs, tile, stride, pool, wanted)
        assert error < (1e-4 if tile >= 7 else 1e-5), (shape, outputs, pool)


@pytest.mark.parametrize(("shape", "outputs"), [((5, 264, 4, 4), 520), ((3, 8, 40, 36), 8)])
def test_long_sums(shape, outputs, set_threads):
    set_threads(2)
    assert winograd_error(shape, outputs, tile=2) < 1e-5


def test_the_largest_tile_keeps_its_accuracy_on_wide_layers():
    assert winograd_error((2, 320, 8, 8), 320, tile=8) < 1e-4


@pytest.mark.parametrize("pool", [False, True])
def test_a_nan_shows_and_stays_in_its_image(pool):
    images, weight = torch.randn(5, 8, 8, 8), torch.randn(8, 8, 3, 3)
    images[3, 0, 4, 4] = torch.nan
    result = winograd(images, weight, None, 1, pool, 4)[0]
    assert result.isnan().flatten(1).any(1).tolist() == [False, False, False, True, False]
    assert winograd_error((3, 8, 7, 7), 8, tile=4, pool=pool) < 1e-5  # nor in the scratch memory


@pytest.mark.parametrize(("channels", "teams"), [(16, 3), (128, 1)])
def test_results_repeat_bit_for_bit_on_several_threads(channels, teams, set_threads):
    set_threads(3)
    assert lay_out(Shape(37, channels, 9, 9, channels, 1, True), 4, 3, True).teams == teams
    images = torch.randn(37, channels, 9, 9, requires_grad=True)
    weight = torch.randn(channels, channels, 3, 3, requires_grad=True)
    first, *others = (
        torch.autograd.grad(winograd(*pair, None, 1, True, 4)[0].square().sum(), pair)
        for pair in [(images, weight)] * 5
    )
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize(("channels", "side"), [(160, 32), (320, 16), (640, 8)])
def test_a_thread_adds_no_copy_of_wide_filters(channels, side):
    shape = Shape(512, channels, side, side, channels, 1, False)
    one, many = (lay_out(shape, best_tile(shape), threads, True) for threads in (1, 64))
    assert many.teams == 1
    assert 4 * (many.scratch_floats - one.scratch_floats) < 64 * 2.5e6  # an image's planes each
    assert 4 * many.scratch_floats < 500e6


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
    def attempt(shape, outputs):
        return convolve(torch.zeros(shape), torch.zeros(outputs, shape[1], 3, 3), None, 1, pool)

    assert attempt((64, 32, 8, 8), 32) is not None
    assert attempt(shape, outputs) is None
