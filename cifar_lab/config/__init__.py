"""Settings: their schema, their composition by Hydra, and the Plan that follows from them."""

from pathlib import Path

from cifar_lab.config.schema import Config

__all__ = ["CONF_DIR", "Config"]

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout has it alongside.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
