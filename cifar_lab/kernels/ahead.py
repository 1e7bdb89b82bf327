"""Building a network's kernels before it trains, so that a plan can say whether they will run."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from cifar_lab.kernels.layout import Shape, best_tile
from cifar_lab.kernels.library import Target, failure_to_build, target_for
from cifar_lab.kernels.matrices import line_transforms
from cifar_lab.kernels.stem import is_stem
from cifar_lab.models.surgery import SavedState, class_of


def build_kernels(network: nn.Module, samples: list[Tensor], batch: int) -> str | None:
    """For batches of this many images like the samples. Return a notice if a build fails."""
    needed: dict[tuple[str, Target, str], None] = {}

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and inputs[0].ndim == 4:
            needed.update(dict.fromkeys(_libraries_for(layer, inputs[0], batch)))

    with SavedState(network).in_place(), ExitStack() as hooks, torch.random.fork_rng(devices=[]):
        for layer in network.modules():
            if class_of(layer) in (nn.Conv2d, nn.BatchNorm2d, nn.SiLU):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        for images in samples:
            with torch.no_grad():
                network(images)
    with ThreadPoolExecutor() as compilers:
        failures = compilers.map(lambda each: failure_to_build(*each), needed)
        return next(filter(None, failures), None)


def _libraries_for(
    layer: nn.Module, images: Tensor, batch: int
) -> Iterator[tuple[str, Target, str]]:
    _, inputs, height, width = images.shape
    if not isinstance(layer, nn.Conv2d):
        if target := target_for(inputs):
            yield "batch_norm", target, ""
        return
    outputs, stride = layer.out_channels, layer.stride[0]
    narrow, wide = target_for(inputs, outputs), target_for(outputs)
    if not wide or (layer.dilation, layer.groups) != ((1, 1), 1):
        return
    is_winograd = layer.kernel_size == (3, 3) and layer.padding in ((1, 1), "same") and stride <= 2
    shape = Shape(batch, inputs, height, width, outputs, stride, pool=False)
    if is_winograd and narrow and (tile := best_tile(shape)):
        yield "winograd", wide, ""
        yield "transforms", narrow, line_transforms(tile, stride)
    elif stride == 1 and is_stem(inputs, *layer.kernel_size):
        yield "stem", wide, ""
