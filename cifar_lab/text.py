"""Names, numbers and tables as text for people."""

import re
import shlex
import sys
from collections.abc import Callable, Sequence

from rich.cells import cell_len, set_cell_size

COLUMN_GAP = "  "


def printable(text: str, can_show: Callable[[str], bool] = str.isprintable) -> str:
    r"""Spell out control characters, and bytes of a file's name that are not UTF-8: `caf\xe9`."""
    return "".join(c if c.isprintable() and can_show(c) else _spelled(c) for c in text)


def _spelled(character: str) -> str:
    if "\udc80" <= character <= "\udcff":  # Python's stand-in for such a byte
        character = chr(ord(character) - 0xDC00)
    return character.encode("unicode_escape").decode()


def shell_line(*words: str) -> str:
    """For the user to paste. Windows' cmd would take single quotes for a part of the word."""
    return " ".join(map(_quoted_for_windows if sys.platform == "win32" else shlex.quote, words))


def _quoted_for_windows(word: str) -> str:
    if re.fullmatch(r"[\w+=:./\\-]+", word):
        return word
    return '"' + re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", word) + '"'


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned by the terminal's cells, of which a Chinese character takes two."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(COLUMN_GAP.join(map(set_cell_size, row, widths)).rstrip() for row in rows)


def format_bytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def format_seconds(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    if seconds >= 2 * 86_400:
        return f"{seconds / 86_400:,.1f} days"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def plural(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith(("s", "batch")) else "s"
    return f"{count:,} {noun}{ending}"
