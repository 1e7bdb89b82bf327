"""The time and memory that a dry run expects, against those of the run.

python -m benchmarks.forecast [default fast90 signature] [--set overrides ...]

`signature` is +experiment=wrn_amp trainer.devices=2, cut to one step and one batch of each
evaluation. Each command has a process of its own.
"""

import argparse
import re
import subprocess
import sys

from benchmarks.fresh import summary_of
from cifar_lab.config.hardware.host import host_memory
from cifar_lab.text import format_bytes

CUT = ("trainer.max_steps=1", "trainer.limit_val_batches=1", "trainer.limit_test_batches=1")
COMMANDS = {
    "default": (),
    "fast90": ("+experiment=fast90",),
    "signature": ("+experiment=wrn_amp", "trainer.devices=2", *CUT),
}
_UNITS = {"s": 1, "min": 60, "h": 3600, "days": 86_400, "MB": 1e6, "GB": 1e9}


def expected(*overrides: str) -> tuple[float, float, str]:
    """Seconds and bytes, as a user reads them, and what was turned on to save memory."""
    command = [sys.executable, "-m", "cifar_lab.train", *overrides, "dry_run=true"]
    printed = subprocess.check_output(command, text=True)
    line = printed[printed.index("Expected:") :].splitlines()[0]
    seconds, peak = (
        sum(float(n) * _UNITS[unit] for n, unit in re.findall(r"([\d.]+) ([A-Za-z]+)", part))
        for part in line.split("peak memory")
    )
    return seconds, peak, " ".join(re.findall(r"so it uses (.*?)\. That", printed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(COMMANDS))
    parser.add_argument("--set", nargs="*", default=[], metavar="OVERRIDE")
    options = parser.parse_args()
    print("| Run | Expected s | Took s | Ratio | Expected peak | Peak | Ratio | Turned on |")
    print("|---|---|---|---|---|---|---|---|")
    for name in options.names:
        overrides = (*COMMANDS[name], *options.set)
        (seconds, peak, savings), summary = expected(*overrides), summary_of(*overrides)
        took, used = summary["total_seconds"], summary["peak_memory_bytes"]
        print(
            f"| {name} | {seconds:.0f} | {took:.0f} | {seconds / took:.2f} | {format_bytes(peak)} "
            f"| {format_bytes(used)} | {peak / used:.2f} | {savings and f'`{savings}`'} |",
            flush=True,
        )
    print(f"\nThe runs could have {format_bytes(host_memory().total)} of memory.")


if __name__ == "__main__":
    main()
