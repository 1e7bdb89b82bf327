"""The settings that a new run takes over from the run whose weights it starts with."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cifar_lab.config.layers import SCHEMA, Layer
from cifar_lab.config.saved import CONFIG_FILE, read_settings
from cifar_lab.config.schema import ModelConfig
from cifar_lab.config.trust import require_own_code
from cifar_lab.files import user_path

_DEFAULTS = (SCHEMA, "model/simple_cnn")
_HOW_TO_TRAIN = ModelConfig.model_fields.keys() - {"name", "target"}


def take_architecture(settings: dict[str, Any], layers: Sequence[Layer], chosen: set[str]) -> bool:
    """Change the settings in place, where the user has made no choice of their own.

    Return whether the network is now that run's.
    """
    source = settings.get("init_from")
    saved = _settings_of(user_path(source)) if isinstance(source, str) and source else {}
    if not isinstance(old := saved.get("model"), dict):
        return False
    asked = [layer for layer in layers if layer.name not in _DEFAULTS]
    model = {key: value for layer in asked for key, value in layer.section("model").items()}
    is_taken = False
    if "model" in chosen or "_target_" in model:
        if settings["model"].get("_target_") != old.get("_target_"):
            return False
    elif settings["model"].get("_target_") != old.get("_target_"):
        if not settings.get("trust_code"):
            require_own_code(old, source, "add trust_code=true")
        kept = {k: v for k, v in settings["model"].items() if k in _HOW_TO_TRAIN or k in model}
        settings["model"] = {k: v for k, v in old.items() if k not in _HOW_TO_TRAIN} | kept
        is_taken = True
    size = saved.get("data", {}).get("image_size")
    if size and not any("image_size" in layer.section("data") for layer in asked):
        settings["data"]["image_size"] = size
    return is_taken


def _settings_of(path: Path) -> dict[str, Any]:
    """Nothing for a file from elsewhere. Loading the weights will say what is wrong with one."""
    if (path / CONFIG_FILE).is_file():
        return read_settings(path)
    if path.is_file():
        import torch

        with suppress(Exception):
            checkpoint = torch.load(path, "cpu", weights_only=True, mmap=True)
            return dict(checkpoint["cifar_lab"]["config"])
    return {}
