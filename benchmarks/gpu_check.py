"""Check cifar_lab on this machine's GPU, with no network, and write a short report.

python -m benchmarks.gpu_check [--recipes NAME ...] [--set OVERRIDE ...] [overrides for wrn ...]

It runs the GPU tests, most of which compare with the CPU, and times wrn_fp32 against wrn_amp. Then
it times each fast recipe beside a plain compiled loop, on its own data if that is on this machine.
The report is written again after each part.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks.fresh import CHECKOUT
from benchmarks.plain_loop import images_per_second
from cifar_lab import compose, console
from cifar_lab.config.hardware.resolve import resolve_hardware
from cifar_lab.config.schema.trainer import TrainerConfig
from cifar_lab.data.load import load_dataset
from cifar_lab.errors import CifarLabError
from cifar_lab.text import format_bytes, format_seconds
from cifar_lab.training.run import run

_SECONDS_FOR_TESTS = 900
_TIMED = (
    "data=shapes", "data.train_size=8192", "data.val_size=0", "trainer.limit_test_batches=0",
    "optimizer.lr=0.001",
)  # fmt: skip


def run_tests(accelerator: str, only: str) -> tuple[list[str], bool]:
    """Lines for the report, and whether all passed."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-k", only, "tests/gpu"]
        env = os.environ | {"CIFAR_LAB_TEST_ACCELERATOR": accelerator}
        with subprocess.Popen([*command, f"--junitxml={results}"], cwd=CHECKOUT, env=env) as tests:
            try:
                tests.wait(_SECONDS_FOR_TESTS)
            except subprocess.TimeoutExpired:
                tests.kill()
                return [f"The tests did not end within {_SECONDS_FOR_TESTS} s."], False
        if not results.exists():
            raise CifarLabError("The tests did not start. Install pytest, and see the error above.")
        cases = list(ElementTree.parse(results).iter("testcase"))
    problems = [(case, part) for case in cases for part in case if part.tag != "system-out"]
    counts = Counter(part.tag for _, part in problems)
    failed = counts["failure"] + counts["error"]
    passed = len(cases) - failed - counts["skipped"]
    lines = [f"Tests: {passed} passed, {failed} failed, {counts['skipped']} skipped."]
    lines += [
        f"- {part.tag}: {case.get('name')}: {part.get('message', '').partition(chr(10))[0][:150]}"
        for case, part in problems
    ]
    return lines, tests.returncode == 0 and passed > 0


def timed(experiment: str, steps: int, overrides: list[str]) -> tuple[str, float]:
    """A row of the table, and the images a second. A first short run lets cuDNN tune."""
    for count in (2, steps):
        config = compose(
            f"+experiment={experiment}", *_TIMED, f"trainer.max_steps={count}", *overrides
        )
        with tempfile.TemporaryDirectory() as folder, console.muted():
            done = run(config, folder)
            summary = done.summary if done else {}
    speed, peak = summary["images_per_second"], format_bytes(summary["peak_memory_bytes"])
    return f"| {experiment} | {summary['precision']} | {speed:,.0f} | {peak} |", speed


def compared(steps: int, overrides: list[str]) -> list[str]:
    (full, slow), (mixed, fast) = (
        timed(name, steps, overrides) for name in ("wrn_fp32", "wrn_amp")
    )
    heading = ["", "| Experiment | Precision | Images/s | Peak memory |", "|---|---|---|---|"]
    return [*heading, full, mixed, "", f"wrn_amp is {fast / slow:.2f} times as fast."]


def fast_recipes() -> list[str]:
    names = sorted(file.stem for file in (CHECKOUT / "conf" / "experiment").glob("*.yaml"))
    return [name for name in names if compose(f"+experiment={name}").model.name == "speednet"]


def data_for(recipe: str) -> list[str]:
    """The recipe's own data if it is on this machine, and else as many synthetic images."""
    offline = ["data.download.enabled=false"]
    try:
        load_dataset(compose(f"+experiment={recipe}", *offline).data)
    except CifarLabError:
        return ["data=shapes", "data.train_size=50000"]
    return offline


def raced(recipes: list[str], overrides: list[str]) -> Iterator[str]:
    """The plain loop comes second, and so finds the code compiled. Neither speed counts that."""
    yield (
        "\n| Recipe | Data | Precision | Test accuracy | Compiling, s | Training, s | Images/s "
        "| Plain loop | Ratio |"
    )
    yield "|---" * 9 + "|"
    for recipe in recipes:
        choices = (f"+experiment={recipe}", *data_for(recipe), "trainer.compile=auto")
        config = compose(*choices, *overrides)
        with tempfile.TemporaryDirectory() as folder, console.muted():
            done = run(config, folder)
            summary = done.summary if done else {}
            ours, plain = summary["images_per_second"], images_per_second(config)
        precision = summary["precision"] + ", not compiled" * (not summary["hardware"]["compile"])
        yield (
            f"| {recipe} | {summary['data']['description']} | {precision} | "
            f"{summary['test_accuracy']:.2%} | {summary['compile_seconds']:.1f} | "
            f"{summary['train_seconds']:.2f} | {ours:,.0f} | {plain:,.0f} | {ours / plain:.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("outputs/gpu-check.md"))
    parser.add_argument("--accelerator", default="gpu", help="cpu rehearses the check itself")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--tests", default="", help="only those that pytest's -k selects")
    parser.add_argument("--recipes", nargs="*", help="by default, all that train a speednet")
    parser.add_argument("--set", nargs="*", default=[], help="overrides for those recipes")
    parser.add_argument("overrides", nargs="*")
    options, started = parser.parse_args(), time.monotonic()
    with console.short_errors():
        hardware = resolve_hardware(
            TrainerConfig.model_validate({"accelerator": options.accelerator})
        )
        name = hardware.accelerator.name
        lines, is_good = run_tests(name, options.tests)

        def write(state: str) -> str:
            heading = (
                f"# {hardware.device_name}: {state if is_good else 'FAILED'}\n\n"
                f"Python {platform.python_version()}, torch {torch.__version__}, in "
                f"{format_seconds(time.monotonic() - started)}.\n"
            )
            options.report.parent.mkdir(parents=True, exist_ok=True)
            options.report.write_text(report := "\n".join([heading, *lines, ""]))
            return report

        on_device = f"trainer.accelerator={name}"
        recipes = fast_recipes() if options.recipes is None else options.recipes
        try:
            write("not finished")
            lines += compared(options.steps, [on_device, *options.overrides])
            for line in raced(recipes, [on_device, *options.set]):
                lines.append(line)
                write("not finished")
        except Exception as error:  # the report must still be written
            lines, is_good = [*lines, "", f"The timed runs failed: {error!r}"], False
        print(f"\n{write('passed')}\nThis is also in {options.report}.")
    sys.exit(not is_good)


if __name__ == "__main__":
    main()
