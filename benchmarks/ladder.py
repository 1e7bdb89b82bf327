"""The recipes' training times beside a peer and a limit, in one run on one CPU.

python -m benchmarks.ladder [--recipes NAME ...] [--rounds N] [--seconds S] [--set overrides ...]

A recipe trains for a few steps at each of its resolutions, and the time is scaled to all its steps.
The limit is the time of the multiplications that our convolutions really do, at the speed of a
large matrix product. The peer is airbench's 94% network in a plain compiled loop, in the faster of
fp32 and native bf16, scaled to airbench's 400,000 images. All take turns, and medians are shown.
"""

import argparse
import functools
import math
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from unittest import mock

import torch
from torch.nn import functional

from benchmarks.rounds import take_turns
from cifar_lab import console
from cifar_lab.config.hardware.accelerators import CPU
from cifar_lab.config.hardware.host import keeping_freed_memory
from cifar_lab.config.hardware.resolve import resolve_hardware
from cifar_lab.config.loading.compose import compose
from cifar_lab.config.plan import Plan
from cifar_lab.kernels import amx, winograd
from cifar_lab.kernels.layout import Shape
from cifar_lab.kernels.matrices import point_count
from cifar_lab.kernels.modules import use_winograd
from cifar_lab.models.speednet import SpeedNet
from cifar_lab.optim.muon import product
from cifar_lab.runs import load_run
from cifar_lab.training.planning.prepare import PreparedRun, prepare_run
from cifar_lab.training.run import run

RECIPES = (
    "default", "fast90", "sprint90", "gpu94", "fast94", "sprint94", "sprint95", "sprint95_8",
    "sprint75_cifar100",
)  # fmt: skip
PEER_IMAGES = 400_000
LAST = torch.channels_last


def seconds_of(work: Callable[[], object], repeats: int) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - started) / repeats


def multiplications_per_second(dtype: torch.dtype) -> float:
    """The best of a few, since a limit is what the machine can do."""
    matrix = torch.randn(1, 2048, 2048).to(dtype)
    return 2048**3 / min(seconds_of(lambda: product(matrix, matrix), 1) for _ in range(5))


def peer(bf16: bool, batch: int) -> Callable[[], float]:
    """It leaves out augmentation and Muon, which favours it."""
    network = SpeedNet(activation="gelu").to(memory_format=LAST)
    network.compile(dynamic=False)
    optimizer = torch.optim.SGD([p for p in network.parameters() if p.requires_grad], 1e-3, 0.9)
    images = torch.randn(batch, 3, 32, 32).contiguous(memory_format=LAST)
    labels = torch.randint(10, (batch,))

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = functional.cross_entropy(network(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def scaled() -> float:
        with keeping_freed_memory():
            step()  # the first compiles, and each takes its memory
            return seconds_of(step, 2) * PEER_IMAGES / batch

    return scaled


def ours(overrides: list[str], plan: Plan, steps: int) -> float:
    """A short run spends the same share of its steps at each resolution as a whole one."""
    unscored = ("trainer.limit_val_batches=0", "trainer.limit_test_batches=0")
    config = compose(
        *overrides, *unscored, "scheduler.warmup_epochs=0", f"trainer.max_steps={steps}"
    )
    with tempfile.TemporaryDirectory() as folder, console.muted():
        run(config, folder)
        return plan.steps * config.data.batch_size / load_run(folder).summary["images_per_second"]


def multiplications(prepared: PreparedRun) -> Counter[torch.dtype]:
    """Of the whole run's 3 x 3 convolutions, by the type that they are done in."""
    plan, counts = prepared.plan, Counter[torch.dtype]()
    use_winograd(network := prepared.new_network().to(memory_format=LAST), plan.hardware.amx)
    for side, steps in Counter(map(plan.resolution, range(plan.steps))).items():
        with mock.patch.object(winograd, "winograd", wraps=winograd.winograd) as kernel:
            network(torch.randn(plan.micro_batch, 3, side, side).contiguous(memory_format=LAST))
        for (images, weight, _, stride, pool, tile), _ in kernel.call_args_list:
            shape = Shape(*images.shape, len(weight), stride, pool)  # type: ignore[call-arg]
            products = (2 + images.requires_grad) * shape.images * shape.inputs * shape.outputs
            dtype = torch.bfloat16 if tile == amx.DIRECT else torch.float32
            counts[dtype] += steps * products * _along_a_side(shape, tile) ** 2
    return counts


def _along_a_side(shape: Shape, tile: int) -> int:
    outputs = shape.computed(shape.width)
    if tile == amx.DIRECT:  # it leaves out the taps beyond the edges
        return 3 * outputs - 1 - (outputs == shape.width)
    return math.ceil(outputs / tile) * point_count(tile, shape.stride)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=RECIPES, help="experiments, or `default`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="about how long a turn is")
    parser.add_argument("--peer-batch", type=int, default=500)
    parser.add_argument("--set", nargs="+", default=[], help="overrides for every recipe")
    options = parser.parse_args()
    dtypes = (torch.float32, torch.bfloat16)[: 1 + CPU.has_bf16(0)]
    turns: dict[object, Callable[[], float]] = {}
    for dtype in dtypes:
        turns[dtype] = functools.partial(multiplications_per_second, dtype)
        turns["peer", dtype] = peer(dtype == torch.bfloat16, options.peer_batch)
    recipes = {n: [f"+experiment={n}"] * (n != "default") + options.set for n in options.recipes}
    for name, overrides in list(recipes.items()):
        if resolve_hardware(compose(*overrides).trainer).amx:
            recipes[f"{name} without AMX"] = [*overrides, "trainer.amx=false"]
    work = {}
    for name, overrides in recipes.items():
        config = compose(*overrides)
        prepared = prepare_run(config, resolve_hardware(config.trainer))
        work[name], plan, sides = multiplications(prepared), prepared.plan, len(config.data.sides)
        first_guess = ours(overrides, plan, sides)  # which also builds the kernels
        steps = sides * max(math.ceil(options.seconds / first_guess * plan.steps / sides), 3)
        turns[name] = functools.partial(ours, overrides, plan, steps)
    rounds = take_turns(turns, lambda name: turns[name](), options.rounds)
    medians = {name: statistics.median(values) for name, values in rounds.items()}

    print("| Recipe | Seconds | Range | Limit | Share of the limit |\n|---|---|---|---|---|")
    best = min(dtypes, key=lambda dtype: medians["peer", dtype])
    peers_name = f"The peer, in {'fp32' if best == torch.float32 else 'bf16'}"
    for name, key in {**{name: name for name in work}, peers_name: ("peer", best)}.items():
        limit = sum(count / max(rounds[dtype]) for dtype, count in work.get(name, {}).items())
        shares = f"{limit:.0f} | {limit / medians[key]:.0%}" if limit else " | "
        spread = f"{min(rounds[key]):.0f} to {max(rounds[key]):.0f}"
        print(f"| {name} | {medians[key]:.0f} | {spread} | {shares} |")


if __name__ == "__main__":
    main()
