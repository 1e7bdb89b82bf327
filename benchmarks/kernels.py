"""What the CPU kernels are worth: images/s of forward and backward passes, with and without them.

On a CPU with native bf16 or AMX it times those too, and names the fastest setting.

python -m benchmarks.kernels [--models NAME ...] [--rounds N] [--batch N] [--bf16]
"""

import argparse
import copy
import statistics
import time

import torch
from torch import Tensor, nn

from benchmarks.rounds import ratio, take_turns
from cifar_lab.config.hardware.accelerators import CPU
from cifar_lab.config.hardware.host import keeping_freed_memory
from cifar_lab.config.loading.compose import compose
from cifar_lab.config.targets.networks import build_network
from cifar_lab.kernels.amx import has_amx
from cifar_lab.kernels.library import has_compiler, suits_this_cpu
from cifar_lab.kernels.modules import use_winograd

WORKLOADS = {
    "simple_cnn": ("model=simple_cnn", 128),
    "resnet20": ("model=resnet20", 128),
    "layer10_cnn": ("model=layer10_cnn", 64),
    "wrn": ("model=wrn", 32),
    "fast90": ("+experiment=fast90", 192),
    "fast94": ("+experiment=fast94", 500),
}
SETTINGS = ("precision=32", "precision=bf16", "amx=true")


def images_per_second(network: nn.Module, images: Tensor, bf16: bool) -> float:
    network.zero_grad()
    started = time.perf_counter()
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        loss = network(images).float().square().mean()
    loss.backward()
    return len(images) / (time.perf_counter() - started)


def measure(override: str, batch: int, rounds: int, bf16: bool) -> list[list[float]]:
    """The rounds of the kernels, of torch in fp32, and perhaps of bf16 and AMX, in alternation."""
    model = compose(override).model
    plain = build_network(model.target, model.arguments, 10)
    plain.to(memory_format=torch.channels_last)
    use_winograd(fast := copy.deepcopy(plain))
    use_winograd(on_amx := copy.deepcopy(plain), on_amx=True)
    images = torch.randn(batch, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    ways = [(fast, False), (plain, False), (plain, True)][: 2 + bf16] + [
        (on_amx, False)
    ] * has_amx()
    with keeping_freed_memory():
        speeds = take_turns(ways, lambda way: images_per_second(way[0], images, way[1]), rounds + 1)
    return [values[1:] for values in speeds.values()]  # the first round warms up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch", type=int, help="in place of each model's own")
    parser.add_argument("--bf16", action="store_true", help="time bf16 even if it is not native")
    options = parser.parse_args()
    if min(options.rounds, 1 if options.batch is None else options.batch) < 1:
        parser.error("--rounds and --batch must be 1 or more")
    if not (suits_this_cpu() and has_compiler()):
        parser.exit(message="The kernels need Linux, AVX2 or NEON, and a C compiler.\n")
    bf16 = options.bf16 or CPU.has_bf16(0)
    header = ["Network", "Batch", "Kernels", "torch", "Ratio"]
    header += ["torch, bf16", "Ratio"] * bf16 + ["Kernels on AMX", "Gain"] * has_amx()
    header += ["Fastest setting"] * bf16
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for name in options.models:
        override, own_batch = WORKLOADS[name]
        batch = options.batch or own_batch
        ours, plain, *others = measure(override, batch, options.rounds, bf16)
        cells = [f"`{name}`", str(batch), f"{statistics.median(ours):,.1f}"]
        for other in (plain, *others[:bf16]):
            cells += [f"{statistics.median(other):,.1f}", ratio(ours, other)]
        if has_amx():
            cells += [f"{statistics.median(others[-1]):,.1f}", ratio(others[-1], ours)]
        if bf16:
            speeds = zip(map(statistics.median, (ours, *others)), SETTINGS, strict=False)
            cells.append(f"`trainer.{max(speeds)[1]}`")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
