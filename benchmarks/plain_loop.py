"""A recipe's network, optimizer and batches in a plain compiled loop, with nothing around it.

It crops, flips, resizes and decays the rate. It leaves out logging, colour jitter, the weight
average and hard examples, which favours it over cifar_lab.
"""

import time

import torch
from torch.nn import functional

from cifar_lab.config import Config
from cifar_lab.config.hardware.resolve import resolve_hardware, tuned
from cifar_lab.optim.optimizers import build_optimizer
from cifar_lab.training.planning.prepare import prepare_run


def images_per_second(config: Config) -> float:
    """As in a run, the first step at each resolution is not timed."""
    hardware = resolve_hardware(config.trainer)
    prepared, device, batch = (
        prepare_run(config, hardware),
        hardware.device(),
        config.data.batch_size,
    )
    plan, pad, side = prepared.plan, config.data.augment.crop_padding, config.data.image_size
    layout = torch.channels_last if hardware.channels_last else torch.contiguous_format
    mean, std = torch.tensor([prepared.normalization.mean, prepared.normalization.std]).to(device)
    pixels = torch.from_numpy(prepared.dataset.train.images).to(device)
    labels = torch.from_numpy(prepared.dataset.train.labels).to(device)
    normal = ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)
    padded = functional.pad(normal, (pad,) * 4, "reflect").permute(0, 2, 3, 1).contiguous()
    grid = torch.arange(side, device=device)

    network = prepared.new_network().to(device).to(memory_format=layout)
    if hardware.compile:
        network.compile(dynamic=False)
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    dtype = torch.bfloat16 if hardware.compute_dtype == torch.bfloat16 else torch.float32
    optimizer = build_optimizer(trainable, config.optimizer, compute_dtype=dtype)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, plan.steps)
    scaler = torch.amp.GradScaler(device.type, enabled=hardware.precision == "16-mixed")
    smoothing = getattr(config.loss, "label_smoothing", 0.0)

    def train(size: int) -> None:
        chosen = torch.randint(len(padded), (batch,), device=device)
        down, right = torch.randint(2 * pad + 1, (2, batch, 1), device=device)
        columns = torch.where(torch.rand(batch, 1, device=device) < 0.5, grid.flip(0), grid) + right
        crops = padded[chosen[:, None, None], (grid + down)[:, :, None], columns[:, None, :]]
        images = crops.permute(0, 3, 1, 2)
        if size != side:
            images = functional.interpolate(images, size, mode="bilinear")
        with hardware.autocast():
            logits = network(images.contiguous(memory_format=layout)).float()
        loss = functional.cross_entropy(logits, labels[chosen], label_smoothing=smoothing)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        decay.step()

    def clock() -> float:
        hardware.accelerator.synchronize(hardware.gpus)
        return time.perf_counter()

    sizes = [plan.resolution(step) for step in range(plan.steps)]
    seconds, firsts = 0.0, dict.fromkeys(sizes)
    with tuned(config.trainer, hardware), torch._dynamo.config.patch(recompile_limit=256):
        torch.backends.cudnn.benchmark = True
        for size in firsts:
            train(size)
            started = clock()
            for _ in range(sizes.count(size) - 1):
                train(size)
            seconds += clock() - started
    return (len(sizes) - len(firsts)) * batch / seconds
