"""Users' names as text that any output can hold."""

from collections.abc import Callable


def printable(text: str, can_show: Callable[[str], bool] = str.isprintable) -> str:
    r"""Spell out control characters, and bytes of a file's name that are not UTF-8: `caf\xe9`."""
    return "".join(c if c.isprintable() and can_show(c) else _spelled(c) for c in text)


def _spelled(character: str) -> str:
    if "\udc80" <= character <= "\udcff":  # Python's stand-in for such a byte
        character = chr(ord(character) - 0xDC00)
    return character.encode("unicode_escape").decode()
