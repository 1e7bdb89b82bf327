"""The accuracy and the time of whole runs, a row for each.

python -m benchmarks.recipe sprint90 [fast90@COMMIT ...] [--seeds 0 1 2] [--set overrides ...]

The recipes take turns, seed by seed, and each run builds its kernels on the clock. A recipe with a
commit is run by that commit's code.
"""

import argparse
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.fresh import summary_of, unpacked
from cifar_lab.kernels.library import kernel_folder


def row(name: str, seed: int, overrides: list[str], source: Path | None) -> str:
    experiment = name.partition("@")[0]
    choice = [] if experiment == "default" else [f"+experiment={experiment}"]
    shutil.rmtree(kernel_folder(), ignore_errors=True)
    started = time.perf_counter()
    summary = summary_of(*choice, *overrides, f"seed={seed}", source=source)
    wall, total = time.perf_counter() - started, summary["total_seconds"]
    augmented = summary["test_accuracy_tta"]
    return (
        f"| {name} | {seed} | {100 * summary['test_accuracy']:.2f} "
        f"| {'' if augmented is None else f'{100 * augmented:.2f}'} "
        f"| {total:.1f} | {wall - total:.1f} | {summary['peak_memory_bytes'] / 1e9:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="+", help="experiments, or `default`")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--earlier-runs", type=int, help="fewer seeds for the earlier commits")
    parser.add_argument("--set", nargs="+", default=[], help="overrides for every run")
    options = parser.parse_args()
    print("| Recipe | Seed | One view | With TTA | Seconds | Off the clock | Peak GB |")
    print("|---|---|---|---|---|---|---|")
    with ExitStack() as stack:
        sources = {
            name: stack.enter_context(unpacked(name.partition("@")[2]))
            for name in options.recipes
            if "@" in name
        }
        for seed in options.seeds:
            for name in options.recipes:
                if name not in sources or seed in options.seeds[: options.earlier_runs]:
                    print(row(name, seed, options.set, sources.get(name)), flush=True)


if __name__ == "__main__":
    main()
