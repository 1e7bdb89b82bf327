"""Lightning's side of checkpoints: how they reach the disk, and where its loops pick up."""

from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.io import CheckpointIO

from cifar_lab.runs.checkpoints import read_checkpoint, write_checkpoint


class SafeCheckpointIO(CheckpointIO):
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        write_checkpoint(Path(path), checkpoint)

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return read_checkpoint(Path(path))

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)


def loop_state(steps_done: int, steps_per_epoch: int) -> dict[str, Any]:
    """Counters that put Lightning at the start of an epoch, whose loader then skips what is done.

    Its own counters count micro-batches, which mean something else after a change of
    accumulation or strategy.
    """

    def counters(value: int, *names: str) -> dict[str, dict[str, int]]:
        return {scope: dict.fromkeys(names, value) for scope in ("total", "current")}

    epochs = counters(steps_done // steps_per_epoch, "ready", "started", "processed", "completed")
    optimizer = {
        "step": counters(steps_done, "ready", "completed"),
        "zero_grad": counters(steps_done, "ready", "started", "completed"),
    }
    return {
        "fit_loop": {
            "epoch_progress": epochs,
            "epoch_loop.state_dict": {"_batches_that_stepped": steps_done},  # what loggers count by
            "epoch_loop.automatic_optimization.optim_progress": {"optimizer": optimizer},
            "epoch_loop.manual_optimization.optim_step_progress": optimizer["step"],
        },
        **{name: {} for name in ("validate_loop", "test_loop", "predict_loop")},
    }
