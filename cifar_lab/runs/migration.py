"""Checkpoints of earlier formats, brought up to date as they are read. No file is changed."""

from typing import Any


def migrated_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 read and split images by other rules, which their runs keep."""
    if isinstance(data := settings.get("data"), dict):
        return settings | {"data": {"rules": 2} | data}
    return settings


def from_format_1(checkpoint: dict[str, Any], record: dict[str, Any]) -> None:
    """Format 1 had no scheduler state, and fixed fields for the sums that it kept."""
    progress = record["progress"]
    steps = progress["steps"]
    # Without a state, the scheduler is replayed up to its step.
    state = {"step": steps, "total_steps": record["planned_steps"], "scheduler": None}
    checkpoint["lr_schedulers"] = [state]
    progress["epoch_totals"] = {
        f"train/epoch_{name}": [progress.pop(f"epoch_{name}_sum"), None]
        for name in ("loss", "accuracy")
    }
    scores = {key: progress.pop(key) for key in ("val_accuracy", "val_loss")}
    progress["validation"] = scores if scores["val_accuracy"] is not None else {}
    record |= {"groups": [], "frozen": None, "needs_module": False}
    record["channels_last"] = record["config"]["trainer"]["channels_last"]
