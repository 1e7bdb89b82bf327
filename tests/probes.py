"""Callbacks and models that look into, or interfere with, a real run."""

import json
import os
import select
import signal
import socket
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode


class Signal(Callback):
    """Send a real signal to this process during the given steps, counted from 1."""

    def __init__(self, steps, name="SIGTERM", rank=0, times=1):
        self.steps, self.number, self.rank, self.times = steps, signal.Signals[name], rank, times

    def on_train_batch_start(self, trainer, module, batch, index):
        place = batch.place
        if place.step + 1 in self.steps and place.done_after and trainer.global_rank == self.rank:
            for _ in range(self.times):
                os.kill(os.getpid(), self.number)


class CtrlC(Callback):
    """On Windows, press it for all processes of the console in a step, counted from 1."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, module, batch, index):
        if batch.place.step + 1 == self.step and trainer.global_rank == 0:
            woken, waker = socket.socketpair()
            waker.setblocking(False)
            before = signal.set_wakeup_fd(waker.fileno())
            os.kill(0, signal.CTRL_C_EVENT)
            select.select([woken], [], [], 200)  # it arrives in another thread
            signal.set_wakeup_fd(before)


class AwaitSignal(Callback):
    """Hold a step, counted from 1, until some signal arrives."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, module, batch, index):
        if batch.place.step + 1 == self.step:
            reading, writing = os.pipe2(os.O_NONBLOCK)
            before = signal.set_wakeup_fd(writing)
            select.select([reading], [], [], 200)
            signal.set_wakeup_fd(before)


class Fail(Callback):
    def __init__(self, step, rank=0):
        self.step, self.rank = step, rank

    def on_train_batch_start(self, trainer, module, batch, index):
        if batch.place.step + 1 == self.step and trainer.global_rank == self.rank:
            raise ZeroDivisionError("a planted bug")


class Poison(Callback):
    """Make a step's loss, or only its gradient, infinite."""

    def __init__(self, step, what):
        self.step, self.what = step, what

    def on_train_batch_start(self, trainer, module, batch, index):
        self.now = batch.place.step + 1 == self.step
        if self.now and self.what == "loss":
            batch.images.fill_(float("nan"))

    def on_after_backward(self, trainer, module):
        if self.now and self.what == "gradient":
            next(module.parameters()).grad.fill_(float("inf"))


class Operators(Callback, TorchDispatchMode):
    """Write down the operators from one step's start to the next one's. Views launch nothing."""

    def __init__(self, step, file):
        TorchDispatchMode.__init__(self)
        self.step, self.file, self.names = step, Path(file), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "aten" and not operator.is_view:
            self.names.append(operator.__name__)
        return operator(*args, **(kwargs or {}))

    def on_train_batch_start(self, trainer, module, batch, index):
        if batch.place.step + 1 == self.step:
            self.__enter__()
        elif batch.place.step == self.step:
            self.__exit__(None, None, None)
            self.file.write_text(json.dumps(self.names))


class Watch(Callback):
    """Write down, per process, what each micro-batch held and which rate it met."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if batch.count:
            line = {
                "step": batch.place.step + 1,
                "global_step": trainer.global_step,
                "lr": trainer.optimizers[0].param_groups[0]["lr"],
                "images": batch.images.double().sum((1, 2, 3)).tolist(),
                "side": batch.images.shape[-1],
                "training": module.network.training,
                "syncs": getattr(trainer.model, "require_forward_param_sync", None),
                "threads": torch.get_num_threads(),
                "nccl_debug": os.environ.get("NCCL_DEBUG"),
                "pid": os.getpid(),
            }
            with (self.folder / f"rank{trainer.global_rank}.jsonl").open("a") as file:
                file.write(json.dumps(line) + "\n")

    def on_validation_batch_start(self, trainer, module, *_):
        assert not module.network.training


def watched(folder):
    return [
        json.loads(line) | {"rank": int(path.stem[4:])}
        for path in sorted(Path(folder).glob("rank*.jsonl"))
        for line in path.read_text().splitlines()
    ]


class AwaitUpdate(Callback):
    """Worker 1 stands still, taking part in nothing, until worker 0's update reaches it."""

    def __init__(self, folder):
        self.waiting, self.seen = Path(folder, "waiting"), Path(folder, "seen")

    def on_train_batch_start(self, trainer, module, batch, index):
        if batch.place.step == 0:
            wait_for(self.waiting.exists)
        elif batch.place.step == 1:
            weight = module.network.head.weight
            before = weight.detach().clone()
            self.waiting.touch()
            wait_for(lambda: not torch.equal(weight, before))
            self.seen.touch()


def wait_for(happened, seconds=60):
    deadline = time.monotonic() + seconds
    while not happened():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.01)


class KeepsAPath(Callback):
    def state_dict(self):
        return {"path": Path("anywhere")}


class Small(nn.Module):
    """A user's own network."""

    def __init__(self, num_classes, hidden=8, greedy=False):
        super().__init__()
        self.greedy = greedy
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(3072, hidden), nn.ReLU(), nn.Linear(hidden, num_classes)
        )

    def forward(self, images):
        if self.greedy and torch.is_grad_enabled():
            torch.empty(2**55)
        return self.layers(images)


class Dropping(Small):
    def __init__(self, num_classes, dropout=0.9):
        super().__init__(num_classes)


class Meet(Callback):
    """Go on only when `count` runs are training at the same time."""

    def __init__(self, folder, count):
        self.folder, self.count = Path(folder), count

    def on_train_start(self, trainer, module):
        (self.folder / f"here-{os.getpid()}").touch()
        wait_for(lambda: len(list(self.folder.glob("here-*"))) == self.count)


class Viewing(nn.Module):
    """Flattens as the tutorials do, which channels-last does not allow."""

    def __init__(self, num_classes):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 2, 8, 8), nn.Linear(32, num_classes)

    def forward(self, images):
        return self.head(self.conv(images).view(len(images), -1))


class WithSpare(Small):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.spare = nn.Linear(1, 1)


class KillOnce(Fail):
    def on_train_batch_start(self, trainer, module, batch, index):
        is_first_try = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        if is_first_try and (batch.place.step + 1, trainer.global_rank) == (self.step, self.rank):
            os.kill(os.getpid(), signal.SIGKILL)


class MakesAFolder:
    """Unpickling it leaves a trace."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path,)
