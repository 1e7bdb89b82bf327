"""Whether two finished runs learned the same, down to every tensor of their checkpoints."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas
import torch

# Up to the hardware or the clock; torch adds `differentiable` as it loads an optimizer.
_INCIDENTAL = ("fused", "foreach", "differentiable", "seconds", "bytes", "compile_steps")
_PARTS = (
    "state_dict",
    "optimizer_states",
    "lr_schedulers",
    "callbacks",
    "MixedPrecision",
    "ImageDataModule",
)


def differences(first: Path, second: Path, tolerance: float = 0) -> list[str]:
    """Name whatever differs by more than the tolerance. With none, every bit counts."""
    found = []
    for name in ("last", "best"):
        one, other = (_learned(run / "checkpoints" / f"{name}.ckpt") for run in (first, second))
        for key in sorted(one.keys() | other.keys()):
            if not (key in one and key in other and _same(one[key], other[key], tolerance)):
                found.append(f"{name}.ckpt: {key}")
    files = [run / "metrics.csv" for run in (first, second)]
    if not tolerance:
        return found + ["metrics.csv"] * (files[0].read_bytes() != files[1].read_bytes())
    one, other = (dict(_leaves(pandas.read_csv(file).to_dict(), "")) for file in files)
    same = one.keys() == other.keys() and all(_same(one[k], other[k], tolerance) for k in one)
    return found + ["metrics.csv"] * (not same)


def _learned(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    checkpoint = torch.load(path, weights_only=True)
    parts = {part: checkpoint.get(part) for part in _PARTS}
    parts["progress"] = checkpoint["cifar_lab"]["progress"]
    return {key: value for key, value in _leaves(parts, "") if not key.endswith(_INCIDENTAL)}


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{key} {name}".strip())
    else:
        yield key, value


def _same(one: Any, other: Any, tolerance: float) -> bool:
    if torch.is_tensor(one) and torch.is_tensor(other):
        fits = (one.shape, one.dtype) == (other.shape, other.dtype)
        return fits and torch.allclose(one.double(), other.double(), rtol=0, atol=tolerance)
    if isinstance(one, float) and isinstance(other, float):
        both_empty = math.isnan(one) and math.isnan(other)
        return one == other or both_empty or abs(one - other) <= tolerance
    return type(one) is type(other) and one == other
