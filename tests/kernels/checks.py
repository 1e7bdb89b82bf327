"""The operators against torch's own in float64."""

import torch
from torch.nn import functional

from cifar_lab.kernels import batch_norm, stem, winograd


def relative_error(ours, exact):
    assert ours.shape == exact.shape
    assert ours.isfinite().all()
    return ((ours - exact).norm() / exact.norm().clamp_min(1e-30)).item()


def largest_error(ours, exact, inputs, clear=1):
    """Of the output and the gradients. `clear` is 0 where rounding may decide a branch."""
    grad_output = torch.randn_like(ours) * clear
    leaves = [leaf for leaf in inputs if leaf is not None and leaf.requires_grad]
    grads = (torch.autograd.grad(out, leaves, grad_output.to(out.dtype)) for out in (ours, exact))
    return max(relative_error(*pair) for pair in [(ours, exact), *zip(*grads, strict=True)])


def doubled(inputs):
    return [None if tensor is None else tensor.double() for tensor in inputs]


def has_clear_winner(features, margin):
    windows = functional.unfold(features.flatten(0, 1)[:, None], 2, stride=2).topk(2, dim=1).values
    return (windows[:, 0] - windows[:, 1] > margin).view_as(functional.max_pool2d(features, 2))


def winograd_error(shape, outputs, tile, stride=1, pool=False, wanted=(True, True, True)):
    sizes = (shape, (outputs, shape[1], 3, 3), (outputs,))
    inputs = [torch.randn(s, requires_grad=w) for s, w in zip(sizes, wanted, strict=True)]
    ours = winograd.winograd(*inputs, stride, pool, tile)[0]
    exact = functional.conv2d(*doubled(inputs), stride, padding=1)
    if not pool:
        return largest_error(ours, exact, inputs)
    clear = has_clear_winner(exact, 0.05)
    return largest_error(ours, functional.max_pool2d(exact, 2), inputs, clear)


def stem_error(shape, outputs, size, padding, biased=True):
    weight = torch.randn(outputs, shape[1], size, size, requires_grad=True)
    inputs = [torch.randn(shape), weight, torch.randn(outputs).requires_grad_() if biased else None]
    exact = functional.conv2d(*doubled(inputs), padding=padding)
    return largest_error(stem.stem(*inputs, padding), exact, inputs)


def batch_norm_error(shape, pool, activation, affine=True):
    vectors = [torch.randn(shape[1], requires_grad=True) if affine else None for _ in range(2)]
    inputs = [(3 * torch.randn(shape) + 2).requires_grad_(), *vectors]
    ours = batch_norm.batch_norm(*inputs, 1e-3, pool, activation)[0]
    images, weight, bias = doubled(inputs)
    exact, clear = functional.batch_norm(images, None, None, weight, bias, True, eps=1e-3), True
    if pool:
        exact, clear = functional.max_pool2d(exact, 2), has_clear_winner(exact, 1e-4)
    activate = {"none": torch.clone, "relu": torch.relu, "silu": functional.silu}[activation]
    return largest_error(ours, activate(exact), inputs, (exact.abs() > 1e-4) & clear)
