"""The stem and BatchNorm against torch in float64, and all operators against torch's rules."""

import random

import pytest
import torch
from torch.nn import functional

from cifar_lab.kernels.batch_norm import batch_norm, batch_norm_backward, normalize
from cifar_lab.kernels.stem import stem, stem_backward
from cifar_lab.kernels.winograd import winograd, winograd_backward
from tests.kernels.checks import batch_norm_error, relative_error, stem_error


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("inputs", "size"), [(3, 3), (3, 2), (1, 5), (3, 4), (5, 3), (4, 2), (7, 1)]
)
def test_stems_agree_with_torch(inputs, size, set_threads):
    draw = random.Random(f"{inputs} {size}")
    for padding in (0, 1) * 4:
        shape = (draw.choice([1, 3, 37]), inputs, *(draw.choice([5, 8, 17, 32]) for _ in range(2)))
        set_threads(draw.choice([1, 2, 3]))
        outputs, biased = draw.choice([8, 16, 24, 40]), draw.choice([False, True])
        assert stem_error(shape, outputs, size, padding, biased) < 1e-5, (shape, outputs)


@pytest.mark.parametrize("activation", ["none", "relu", "silu"])
@pytest.mark.parametrize("pool", [False, True])
def test_batch_norm_agrees_with_torch(pool, activation, set_threads):
    draw = random.Random(f"{pool} {activation}")
    for affine in (False, True) * 4:
        sides = (draw.choice([2, 6, 14] if pool else [2, 3, 7, 16]) for _ in range(2))
        shape = (draw.choice([2, 5, 33]), draw.choice([8, 24, 80]), *sides)
        set_threads(draw.choice([1, 2, 3]))
        assert batch_norm_error(shape, pool, activation, affine) < 1e-5, shape


def test_a_large_mean_does_not_swamp_the_variance():
    images = torch.randn(64, 8, 32, 32) + 1e4
    images[:, 0] = 7
    mean, variance = batch_norm(images, None, None, 1e-5, False, "none")[1]
    assert relative_error(mean, images.double().mean((0, 2, 3))) < 1e-7
    assert relative_error(variance, images.double().var((0, 2, 3), correction=0)) < 1e-6
    assert variance[0] == 0


def test_batch_norm_is_the_same_on_any_number_of_threads(set_threads):
    images, results = torch.randn(37, 16, 10, 10, requires_grad=True), []
    for threads in (1, 3):
        set_threads(threads)
        output = batch_norm(images, None, None, 1e-5, True, "silu")[0]
        results.append((output, *torch.autograd.grad(output, images, output)))
    assert all(map(torch.equal, *results))


def test_equal_values_in_a_window_pass_the_gradient_to_the_first_as_in_torch():
    images = torch.randint(3, (4, 8, 6, 6)).float().requires_grad_()
    ours = batch_norm(images, None, None, 1e-5, True, "none")[0]
    exact = functional.batch_norm(images.double(), None, None, training=True)
    outputs, weights = (ours, functional.max_pool2d(exact, 2)), torch.randn_like(ours)
    grads = (torch.autograd.grad((output * weights).sum(), images)[0] for output in outputs)
    assert relative_error(*grads) < 1e-5


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_activations_hold_over_their_whole_range(activation):
    extremes = torch.tensor([torch.nan, torch.inf, 1e30, 500, -500, 0, 1e-20, -1e-20])
    values = torch.cat([torch.linspace(-100, 100, 8000), extremes]).view(-1, 8, 1, 1)
    unchanged = torch.tensor([[0.0], [1.0]]).expand(2, 8)
    ours = normalize(values, None, None, 0.0, False, activation, unchanged)
    exact = getattr(functional, activation)(values.double())
    torch.testing.assert_close(ours.double(), exact, rtol=1e-6, atol=1e-30, equal_nan=True)


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def plain(*shapes):
    return [torch.randn(shape) for shape in shapes]


IMAGES, POOLED, FILTERS, PHOTOS, STEM = (
    *((3, 8, 6, 6), (3, 8, 3, 3), (8, 8, 3, 3)),
    *((3, 3, 6, 6), (8, 3, 3, 3)),
)
WINNERS, MOMENTS = torch.zeros(3, 1, 8, dtype=torch.int32), torch.ones(2, 8)
CALLS = [
    (winograd, (*leaves(IMAGES, FILTERS, 8), 1, True, 2)),
    (winograd, (*leaves(IMAGES, FILTERS), None, 2, False, 2)),
    (winograd_backward, (*plain(POOLED, IMAGES, FILTERS), WINNERS, 1, True, 2, [True, True])),
    (winograd_backward, (*plain(POOLED, IMAGES, FILTERS), WINNERS, 1, True, 2, [True, False])),
    (stem, (*plain(PHOTOS), *leaves(STEM, 8), 1)),
    (stem_backward, (*plain(IMAGES, PHOTOS, STEM), 1)),
    (batch_norm, (*leaves(IMAGES, 8, 8), 1e-5, True, "relu")),
    (batch_norm, (*leaves(IMAGES), None, None, 1e-5, False, "silu")),
    (batch_norm, (*leaves(IMAGES, 8, 8), 1e-5, False, "relu", *leaves(IMAGES))),
    (batch_norm, (*leaves(IMAGES, 8, 8), 1e-5, False, "relu", *leaves(IMAGES), IMAGES[0])),
    (normalize, (*plain(IMAGES, 8, 8), 1e-5, False, "relu", MOMENTS, *plain(IMAGES))),
    (normalize, (*plain(IMAGES, 8, 8), 1e-5, True, "relu", MOMENTS)),
    (
        batch_norm_backward,
        (*plain(IMAGES, 8, 8), 1e-5, True, "relu", MOMENTS, *plain(POOLED), None),
    ),
    (
        batch_norm_backward,
        (*plain(IMAGES, 8, 8), 1e-5, False, "silu", MOMENTS, *plain(IMAGES, IMAGES)),
    ),
]
NAMES = [operator.name() for operator, _ in CALLS]


@pytest.mark.parametrize(("operator", "arguments"), CALLS, ids=NAMES)
def test_operators_pass_opcheck(operator, arguments):
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("operator", "arguments"), CALLS, ids=NAMES)
def test_operators_refuse_tensors_that_their_kernels_would_overrun(operator, arguments):
    for place, tensor in enumerate(arguments):
        if not isinstance(tensor, torch.Tensor):
            continue
        for wrong in (tensor.half(), tensor[:, :2] if tensor.ndim == 4 else tensor[..., :2]):
            with pytest.raises(ValueError, match="has no kernel for these arguments"):
                operator(*arguments[:place], wrong, *arguments[place + 1 :])
