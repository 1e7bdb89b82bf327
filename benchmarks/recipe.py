"""A recipe's time as a share of the reference time T, and its speed as a share of the limit.

python -m benchmarks.recipe fast90 [--seeds 0 1 2 3 4] [overrides ...]

T is the time of the published 94% recipe as a plain loop: speednet at widths 64, 256, 256 with
GELU on 400,000 images of 32 px, scaled up from a few passes at batch 2,000. The limit is the best
rate of a large matrix product. Both use bf16 where the CPU has it, and are taken before every
seed, in a fresh process with the default allocator.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.fresh import summary_of
from cifar_lab.config import Config
from cifar_lab.config.compose import compose
from cifar_lab.config.hardware import cpu_has_bf16
from cifar_lab.models.build import build_network
from cifar_lab.models.speednet import SpeedNet


def seconds(work: Callable[[], object], repeats: int) -> list[float]:
    work()
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return times


def reference() -> tuple[float, float]:
    """T in seconds, and the limit in FLOP/s."""
    bf16 = cpu_has_bf16()
    network = SpeedNet(widths=(64, 256, 256), activation="gelu")
    network.to(memory_format=torch.channels_last)
    images = torch.randn(2000, 3, 32, 32).to(memory_format=torch.channels_last)

    def one_pass() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            logits = network(images)
        logits.sum().backward()

    reference_seconds = statistics.median(seconds(one_pass, 3)) * 400_000 / len(images)
    matrix = torch.randn(2048, 2048, dtype=torch.bfloat16 if bf16 else torch.float32)
    return reference_seconds, 2 * len(matrix) ** 3 / min(seconds(lambda: matrix @ matrix, 10))


def flops_per_image(config: Config) -> float:
    """In convolutions and matrix products, forward and backward, over the resolutions."""
    network = build_network(config.model.target, config.model.arguments, 10)
    sides = config.data.augment.resolutions
    with FlopCounterMode(display=False) as counter:
        for side in sides:
            network(torch.randn(2, 3, side, side)).sum().backward()
    return counter.get_total_flops() / (2 * len(sides))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    options = parser.parse_intermixed_args()
    overrides = [f"+experiment={options.experiment}", "trainer.accelerator=cpu", *options.overrides]
    flops = flops_per_image(compose(*overrides))
    if not cpu_has_bf16():
        print("This CPU lacks bf16. Its fp32 product is no true limit: convolutions outrun it.\n")
    print(
        "| Seed | Test | With TTA | Seconds | T | Time / T | Of the limit | Off the clock | Peak |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
    for seed in options.seeds:
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            reference_seconds, limit = fresh.submit(reference).result()
        started = time.perf_counter()
        summary = summary_of(*overrides, f"seed={seed}")
        wall, total = time.perf_counter() - started, summary["total_seconds"]
        augmented = summary["test_accuracy_tta"] or float("nan")
        print(
            f"| {seed} | {summary['test_accuracy']:.2%} | {augmented:.2%} "
            f"| {total:.0f} | {reference_seconds:,.0f} s | {total / reference_seconds:.3f} "
            f"| {flops * summary['images_per_second'] / limit:.0%} of {limit / 1e9:.0f} GFLOP/s "
            f"| {wall - total:.0f} s | {summary['peak_memory_bytes'] / 1e9:.2f} GB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
