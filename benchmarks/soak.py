"""Kill a run again and again, resume it, and compare it with a run that was left alone.

python -m benchmarks.soak --kills 50 --devices 1
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.differences import differences

RECIPE = (
    "data=shapes", "data.train_size=200", "data.val_size=40", "data.test_size=50",
    "data.batch_size=16", "model=wrn_preact", "model.depth=10", "model.width=1",
    "model.dropout=0.3", "trainer.accumulate_grad_batches=2", "trainer.accelerator=cpu",
    "trainer.threads=1", "trainer.max_epochs=-1", "trainer.log_every_n_steps=1",
    "trainer.checkpoint_every_seconds=0", "average.decay=0.9",
)  # fmt: skip
BLOWS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGKILL", "SIGKILL during a save")
_PATIENCE_SECONDS = 300


def start(arguments: Sequence[str]) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "cifar_lab.train", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def last_row(directory: Path) -> int:
    with suppress(OSError, ValueError, IndexError):
        return int((directory / "metrics.csv").read_text().splitlines()[-1].split(",")[0])
    return 0


def strike(arguments: Sequence[str], directory: Path, blow: str, dice: random.Random) -> str:
    """Start the command, let it make some steps, and hit it. Return what it printed."""
    target = last_row(directory) + dice.randint(2, 5)
    process = start(arguments)
    deadline = time.monotonic() + _PATIENCE_SECONDS

    def wait_until(happened: Any) -> None:
        while not happened():
            if process.poll() is not None or time.monotonic() > deadline:
                process.kill()
                raise RuntimeError(f"No chance for {blow}:\n{process.communicate()[0]}")
            time.sleep(0.0005)

    wait_until(lambda: last_row(directory) >= target)
    descendants = psutil.Process(process.pid).children(recursive=True)
    if "save" in blow:
        wait_until(lambda: any((directory / "checkpoints").glob(".*.staged")))
        for descendant in descendants:  # the one that is writing must not get to finish
            descendant.kill()
    else:
        time.sleep(dice.uniform(0, 0.15))
    number = signal.Signals[blow.split()[0]]
    process.send_signal(number)
    output = process.communicate(timeout=_PATIENCE_SECONDS)[0]
    expected = -number if number == signal.SIGKILL else 128 + number
    if process.returncode != expected:
        raise RuntimeError(f"{blow} gave the exit status {process.returncode}:\n{output}")
    if survivors := still_alive(descendants):
        raise RuntimeError(f"{survivors} outlived their parent")
    return output


def still_alive(processes: list[psutil.Process], seconds: float = 10) -> list[psutil.Process]:
    def lives(process: psutil.Process) -> bool:
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + seconds
    while any(map(lives, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(lives, processes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    dice = random.Random(options.seed)
    recipe = [
        *RECIPE,
        f"trainer.devices={options.devices}",
        f"trainer.max_steps={10 * options.kills + 10}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        struck, calm = Path(folder, "struck"), Path(folder, "calm")
        arguments = [*recipe, f"hydra.run.dir={struck}"]
        for kill in range(1, options.kills + 1):
            blow = dice.choice(BLOWS)
            strike(arguments, struck, blow, dice)
            print(f"{kill}: {blow} near step {last_row(struck)}", file=sys.stderr)
            arguments = [f"resume={struck}"]
        for command in (arguments, [*recipe, f"hydra.run.dir={calm}"]):
            process = start(command)
            output = process.communicate()[0]
            if process.returncode:
                sys.exit(output)
        if found := differences(struck, calm):
            sys.exit(f"The runs differ in: {', '.join(found)}")
        print(f"Survived {options.kills} kills: every tensor and metrics.csv are identical.")


if __name__ == "__main__":
    main()
