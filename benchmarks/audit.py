"""How many of an audit's first suspects are labels that were changed at random.

python -m benchmarks.audit [overrides ...]

It changes 5% of the labels of 6,000 training images, and trains three folds of fast90.
"""

import argparse
import tempfile

from cifar_lab import console, sweep
from cifar_lab.runs import load_run
from cifar_lab.runs.analysis.audit import audit_labels
from cifar_lab.runs.analysis.table import load_runs

RECIPE = (
    "+experiment=fast90", "data.subset=6000", "data.label_noise=0.05", "data.folds=3",
    "data.fold=0,1,2", "trainer.limit_test_batches=0",
)  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    overrides = parser.parse_args().overrides
    with tempfile.TemporaryDirectory() as folder, console.muted():
        sweep(*RECIPE, *overrides, "sweep.jobs=2", f"hydra.sweep.dir={folder}")
        found = audit_labels(folder)
        classes = load_run(load_runs(folder)["path"][0]).summary["data"]["classes"]
    is_changed = found.table["given_label"].map(classes.index) != found.data.labels[found.rows]
    print(
        f"Of the first {len(is_changed[:100])} suspects, {is_changed[:100].sum()} were changed.\n"
        f"Of all {len(is_changed):,} suspects among {len(found.checked):,} images, "
        f"{is_changed.sum()} were."
    )


if __name__ == "__main__":
    main()
