"""Which code a saved run may name freely, and which needs `trust_code`."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

from cifar_lab.config.schema import CLASSIFIER
from cifar_lab.errors import CifarLabError

TIMM = "cifar_lab.models.pretrained.timm_network"
_OWN_PACKAGES = ("cifar_lab.models.", "cifar_lab.optim.", "cifar_lab.data.augment.transforms.")


def is_ours(target: object) -> bool:
    """By its path alone. `Target` refuses such a path if it leads anywhere else."""
    return isinstance(target, str) and (target == CLASSIFIER or target.startswith(_OWN_PACKAGES))


def outside_code(settings: Any, key: str = "") -> Iterator[str]:
    """Every `_target_` that is not ours, at any depth, and any plugin that NCCL would load."""
    if key.rpartition(".")[2] == "_target_":
        yield from [] if is_ours(settings) else [str(settings)]
    elif isinstance(settings, Mapping):
        for name, value in settings.items():
            yield from outside_code(value, f"{key}.{name}".lstrip("."))
    elif isinstance(settings, list):
        for value in settings:
            yield from outside_code(value, key)
    elif key.startswith("trainer.ddp.env.") and "PLUGIN" in key:
        yield str(settings)


def require_own_code(
    settings: Any, origin: object, remedy: str, typed: Container[str] = ()
) -> None:
    """`typed` is the code that the user has named themselves."""
    if named := [code for code in dict.fromkeys(outside_code(settings)) if code not in typed]:
        raise CifarLabError(
            f"{origin} names code from outside cifar_lab: {', '.join(named)}. "
            f"If you trust the run, {remedy}."
        )
