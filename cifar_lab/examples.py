"""Something for the notebooks to look at."""

import os
from pathlib import Path

import pandas

from cifar_lab import fit
from cifar_lab.config.loading.overrides import path_override
from cifar_lab.runs.analysis.table import load_runs


def runs_or_demo(folder: str | os.PathLike[str]) -> pandas.DataFrame:
    """`load_runs(folder)`, after training a small demo there if it has no finished run."""
    if not (Path(folder).is_dir() and "finished" in set(load_runs(folder)["status"])):
        place = path_override("hydra.run.dir", Path(folder, "demo"))
        fit("+experiment=demo", "trainer.max_epochs=1", "resume=auto", place)
    return load_runs(folder)
