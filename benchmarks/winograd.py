"""What the Winograd kernels are worth: forward and backward passes with and without them.

python -m benchmarks.winograd [--rounds N]
"""

import argparse
import copy
import statistics
import time

import torch
from torch import Tensor, nn

from benchmarks.speed import ratio
from cifar_lab.config.compose import compose
from cifar_lab.config.networks import build_network
from cifar_lab.kernels.modules import use_winograd
from cifar_lab.training.tuning import keeping_freed_memory

BATCH_SIZES = {
    "model=simple_cnn": 128,
    "model=resnet20": 128,
    "model=layer10_cnn": 64,
    "model=wrn": 32,
    "+experiment=fast90": 192,
    "+experiment=fast94": 500,
}


def images_per_second(network: nn.Module, images: Tensor) -> float:
    network.zero_grad()
    started = time.perf_counter()
    network(images).square().mean().backward()
    return len(images) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print("| Network | Batch | torch | Winograd | Ratio |\n|---|---|---|---|---|")
    for choice, batch in BATCH_SIZES.items():
        model = compose(choice).model
        plain = build_network(model.target, model.arguments, 10)
        plain.to(memory_format=torch.channels_last)
        use_winograd(fast := copy.deepcopy(plain))
        images = torch.randn(batch, 3, 32, 32).to(memory_format=torch.channels_last)
        with keeping_freed_memory():
            pairs = [
                [images_per_second(n, images) for n in (plain, fast)] for _ in range(rounds + 1)
            ]
        before, after = map(list, zip(*pairs[1:], strict=True))  # the first round warms up
        medians = " | ".join(f"{statistics.median(rates):,.1f}" for rates in (before, after))
        print(
            f"| `{choice.split('=')[1]}` | {batch} | {medians} | {ratio(after, before)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
