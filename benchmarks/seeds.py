"""What each seed of a compiled sweep spends apart from its steps, starting from an empty cache.

python -m benchmarks.seeds [--seeds N] [--steps N] [overrides in place of gpu94 ...]

A job lasts from the sweep's line that starts it to the line that counts it as done. All of that
but `train_seconds` counts against it: starting, reading, compiling with the steps in which that
happens, and the last save. The last seed is then trained alone, and must give the same bits.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.differences import differences
from cifar_lab.runs import load_run

_TRAIN = (sys.executable, "-m", "cifar_lab.train")
_FIXED = ("trainer.compile=true", "trainer.limit_test_batches=0", "logger.curves=false")


def job_seconds(arguments: list[str], env: dict[str, str]) -> list[float]:
    with subprocess.Popen([*_TRAIN, "-m", *arguments], stdout=subprocess.PIPE, env=env) as sweep:
        lines = (line for line in sweep.stdout or () if line.startswith((b"Job ", b"Sweep: ")))
        times = [time.perf_counter() for _ in lines]
    if sweep.returncode:
        raise subprocess.CalledProcessError(sweep.returncode, sweep.args)
    return [end - start for start, end in zip(times[::2], times[1::2], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("overrides", nargs="*", default=["+experiment=gpu94"])
    options = parser.parse_args()
    recipe = [*_FIXED, f"trainer.max_steps={options.steps}", *options.overrides]
    with tempfile.TemporaryDirectory() as name:
        folder, last = Path(name), options.seeds - 1
        # torch keeps its precompiled headers in the temporary folder, whatever its cache is.
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder / "cache"), "TMPDIR": name}
        grid = [f"seed=range({options.seeds})", f"hydra.sweep.dir={folder / 'sweep'}"]
        grid.append("sweep.reuse=false")
        whole = job_seconds([*recipe, *grid], env)
        jobs = [load_run(*folder.glob(f"sweep/seed-{seed}_*")) for seed in range(options.seeds)]
        apart = [s - job.summary["train_seconds"] for s, job in zip(whole, jobs, strict=True)]
        print("| Seed | Seconds apart from training | Of these, compiling | Share of the first |")
        print("|---|---|---|---|")
        for seed, (job, seconds) in enumerate(zip(jobs, apart, strict=True)):
            compiling = job.summary["compile_seconds"]
            print(f"| {seed} | {seconds:.1f} | {compiling:.1f} | {seconds / apart[0]:.1%} |")
        alone = [*_TRAIN, *recipe, f"seed={last}", f"hydra.run.dir={folder / 'alone'}"]
        subprocess.run(alone, check=True, stdout=subprocess.DEVNULL, env=env)
        if found := differences(jobs[last].path, folder / "alone"):
            sys.exit(f"Seed {last} differs when it is trained alone, as in {found[0]}.")
        compiling = load_run(folder / "alone").summary["compile_seconds"]
        print(
            f"\nAlone, seed {last} gives the same weights, and compiles for {compiling:.1f} s "
            "with the cache that the sweep left on disk."
        )


if __name__ == "__main__":
    main()
