"""The ways in which a command ends early. Any other exception is a bug and keeps its traceback."""

import difflib
import importlib.util
from collections.abc import Iterable


class CifarLabError(Exception):
    """A failure whose message names the cause and the remedy, and needs no traceback."""


class Interrupted(BaseException):
    """A signal stopped the work. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that offers the nearest name; or nothing."""
    nearest = difflib.get_close_matches(typed.lower(), list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Fail with the install command unless the modules of an optional extra are present."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise CifarLabError(
                f"{purpose} needs {module}, which is not installed. "
                f"In the project's folder, run: pip install '.[{extra}]'"
            )
