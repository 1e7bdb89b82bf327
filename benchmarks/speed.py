"""cifar_lab's training speed against a stock PyTorch script and a bare tuned loop.

python -m benchmarks.speed [--models simple_cnn ...] [--rounds N]

Each contender lives in a process of its own, since the allocator setting is process-wide. They
take turns, in an order that is reversed every round; a ratio is the median of the rounds' ratios.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from multiprocessing import get_context
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms

from benchmarks.rounds import ratio, take_turns
from cifar_lab import console
from cifar_lab.config import Config
from cifar_lab.config.hardware.host import keeping_freed_memory, usable_cores
from cifar_lab.config.hardware.resolve import resolve_hardware
from cifar_lab.config.loading.compose import compose
from cifar_lab.kernels.modules import use_winograd
from cifar_lab.runs import load_run
from cifar_lab.training.planning.prepare import PreparedRun, prepare_run
from cifar_lab.training.run import run


class Workload(NamedTuple):
    model: str
    batch: int
    steps: int
    """In a turn."""
    rounds: int
    overrides: tuple[str, ...] = ()


WORKLOADS = {
    "simple_cnn": Workload("simple_cnn", 128, 20, 15),
    "layer10_cnn": Workload("layer10_cnn", 128, 3, 3),
    "wrn": Workload("wrn", 16, 2, 3),
}


def config_for(workload: Workload) -> Config:
    return compose(
        f"model={workload.model}",
        f"data.batch_size={workload.batch}",
        f"trainer.max_steps={workload.steps}",
        "trainer.limit_val_batches=0",
        "trainer.limit_test_batches=0",
        *workload.overrides,
    )


@cache
def prepared_for(workload: Workload) -> PreparedRun:
    config = config_for(workload)
    return prepare_run(config, resolve_hardware(config.trainer))


def device_of(prepared: PreparedRun) -> torch.device:
    return prepared.plan.hardware.device()


def images_per_second(
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Iterable[tuple[Tensor, Tensor]],
    bf16: bool,
) -> float:
    """The first batch is not timed, which if anything favours these loops over cifar_lab."""
    device, count, started = next(network.parameters()).device, 0, 0.0
    for images, labels in batches:
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            loss = functional.cross_entropy(network(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if not started:
            loss.item()
            started = time.perf_counter()
        else:
            count += len(labels)
    loss.item()  # waits for a GPU
    return count / (time.perf_counter() - started)


class PilImages(Dataset):
    """What torchvision's CIFAR10 class does for each item, with the tutorials' transforms."""

    def __init__(self, prepared: PreparedRun) -> None:
        self.split = prepared.dataset.train
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize(prepared.normalization.mean, prepared.normalization.std),
            ]
        )

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = Image.fromarray(self.split.images[index])
        return self.transform(image), int(self.split.labels[index])


@cache
def stock_loader(workload: Workload) -> DataLoader:
    """The workers persist, so that their start, which a real epoch amortises, is not timed."""
    batch, steps = workload.batch, workload.steps
    images = PilImages(prepared_for(workload))
    sampler = RandomSampler(images, num_samples=batch * (steps + 1))
    return DataLoader(images, batch, sampler=sampler, num_workers=2, persistent_workers=True)


def stock(workload: Workload) -> float:
    prepared = prepared_for(workload)
    network = prepared.new_network().to(device_of(prepared))
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    return images_per_second(network, optimizer, stock_loader(workload), bf16=False)


def bare(workload: Workload) -> float:
    """The tuned path with nothing around it. It shares no data code with cifar_lab."""
    batch, steps = workload.batch, workload.steps
    prepared = prepared_for(workload)
    device = device_of(prepared)
    stored = torch.from_numpy(prepared.dataset.train.images).to(device)
    labels = torch.from_numpy(prepared.dataset.train.labels).to(device)
    mean, std = 255 * torch.tensor(
        [prepared.normalization.mean, prepared.normalization.std], device=device
    )
    grid, each = torch.arange(32, device=device), torch.arange(batch, device=device)[:, None, None]

    def batches() -> Iterable[tuple[Tensor, Tensor]]:
        for chosen in torch.randperm(len(stored), device=device).split(batch)[: steps + 1]:
            padded = functional.pad(stored[chosen], (0, 0, 4, 4, 4, 4))
            down, right = torch.randint(9, (2, batch, 1), device=device)
            flips = torch.rand(batch, 1, device=device) < 0.5
            columns = torch.where(flips, 31 - grid, grid) + right
            pixels = padded[each, (grid + down)[:, :, None], columns[:, None, :]]
            yield ((pixels - mean) / std).permute(0, 3, 1, 2), labels[chosen]

    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    with keeping_freed_memory():
        network = prepared.new_network().to(device).to(memory_format=torch.channels_last)
        if prepared.plan.hardware.winograd:
            use_winograd(network)
        optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
        bf16 = prepared.plan.hardware.precision == "bf16-mixed"
        return images_per_second(network, optimizer, batches(), bf16)


def ours(workload: Workload) -> float:
    with tempfile.TemporaryDirectory() as folder, console.muted():
        run(config_for(workload), folder)
        return load_run(folder).summary["images_per_second"]


def measure(workload: Workload, rounds: int) -> dict[str, list[float]]:
    contenders = {"stock": stock, "ours": ours, "bare": bare}
    with ExitStack() as stack:
        spawn = get_context("spawn")
        homes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in contenders}
        speeds = take_turns(
            contenders,
            lambda name: homes[name].submit(contenders[name], workload).result(),
            rounds + 1,
        )
    return {name: values[1:] for name, values in speeds.items()}  # the first round warms up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, help="in place of each model's own number")
    parser.add_argument("overrides", nargs="*", help="for the data, such as data.root=PATH")
    options = parser.parse_args()
    hardware = resolve_hardware(compose().trainer)
    print(f"{hardware.device_name}, {usable_cores()} cores, tuned path in {hardware.precision}\n")
    print("| Model | Batch | Rounds | Stock | cifar_lab | Bare loop | To stock | To bare loop |")
    print("|---|---|---|---|---|---|---|---|")
    for model in options.models:
        workload = WORKLOADS[model]._replace(overrides=tuple(options.overrides))
        speeds, batch = measure(workload, options.rounds or workload.rounds), workload.batch
        medians = " | ".join(f"{statistics.median(values):,.1f}" for values in speeds.values())
        ratios = " | ".join(ratio(speeds["ours"], speeds[rival]) for rival in ("stock", "bare"))
        print(f"| `{model}` | {batch} | {len(speeds['ours'])} | {medians} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
