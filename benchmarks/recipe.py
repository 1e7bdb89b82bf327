"""A recipe's time as a share of the reference time T, and its speed as a share of the limit.

python -m benchmarks.recipe fast90 [--seeds 0 1 2 3 4] [overrides ...]

T is the time of the published 94% recipe as a plain loop: speednet at widths 64, 256, 256 with
GELU on 400,000 images of 32 px, scaled up from passes at batch 2,000. The limit is the best speed
of a large matrix product. Both use bf16 where the CPU has it, and are taken around every seed, in a
fresh process with the default allocator.
"""

import argparse
import shutil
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
from cifar_lab.config.networks import build_network
from cifar_lab.kernels.library import kernel_folder
from cifar_lab.models.speednet import SpeedNet


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def reference(batch_size: int) -> tuple[float, float]:
    """T in seconds from one pass, and the limit in FLOP/s."""
    bf16 = cpu_has_bf16()
    network = SpeedNet(widths=(64, 256, 256), activation="gelu")
    network.to(memory_format=torch.channels_last)
    images = torch.randn(batch_size, 3, 32, 32).to(memory_format=torch.channels_last)

    def one_pass(batch: torch.Tensor) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            logits = network(batch)
        logits.sum().backward()

    one_pass(images[:100])  # starts the threads, and loads the code
    reference_seconds = seconds(lambda: one_pass(images)) * 400_000 / len(images)
    matrix = torch.randn(2048, 2048, dtype=torch.bfloat16 if bf16 else torch.float32)
    fastest = min(seconds(lambda: matrix @ matrix) for _ in range(10))
    return reference_seconds, 2 * len(matrix) ** 3 / fastest


def fresh_reference(batch_size: int) -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        return fresh.submit(reference, batch_size).result()


def flops_per_image(config: Config) -> float:
    """In direct convolutions and matrix products, both ways, over the resolutions."""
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
    parser.add_argument("--reference-batch", type=int, default=2000, help="of the passes for T")
    options = parser.parse_intermixed_args()
    overrides = [f"+experiment={options.experiment}", "trainer.accelerator=cpu", *options.overrides]
    flops = flops_per_image(compose(*overrides))
    print("| Seed | Test | With TTA | Seconds | GFLOP/s | Off the clock | Peak |")
    print("|---|---|---|---|---|---|---|")
    references, summaries = [fresh_reference(options.reference_batch)], []
    for seed in options.seeds:
        shutil.rmtree(kernel_folder(), ignore_errors=True)  # so that compiling is on the clock
        started = time.perf_counter()
        summaries.append(summary := summary_of(*overrides, f"seed={seed}"))
        wall, total = time.perf_counter() - started, summary["total_seconds"]
        augmented = summary["test_accuracy_tta"] or float("nan")
        print(
            f"| {seed} | {summary['test_accuracy']:.2%} | {augmented:.2%} | {total:.0f} "
            f"| {flops * summary['images_per_second'] / 1e9:.0f} "
            f"| {wall - total:.0f} s | {summary['peak_memory_bytes'] / 1e9:.2f} GB |",
            flush=True,
        )
        references.append(fresh_reference(options.reference_batch))

    def mean(key: str) -> float:
        return statistics.fmean(summary[key] or float("nan") for summary in summaries)

    times, limits = zip(*references, strict=True)
    reference_seconds, limit = statistics.median(times), max(limits)
    print(
        f"\nMean: {mean('test_accuracy'):.2%}, and {mean('test_accuracy_tta'):.2%} with TTA, "
        f"in {mean('total_seconds'):.0f} s = {mean('total_seconds') / reference_seconds:.3f} T, "
        f"at {flops * mean('images_per_second') / limit:.0%} of the limit.\n"
        f"T is {reference_seconds:,.0f} s ({min(times):,.0f} to {max(times):,.0f}), "
        f"and the limit {limit / 1e9:.0f} GFLOP/s in {'bf16' if cpu_has_bf16() else 'fp32'}."
    )
    if summaries[0]["hardware"]["winograd"]:
        print("The FLOPs are those of direct convolutions; Winograd's method does fewer.")


if __name__ == "__main__":
    main()
