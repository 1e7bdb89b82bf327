"""Pieces of a self-contained page. Whatever text they are given stays text."""

import base64
import html
import io
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cifar_lab.text import printable

_THUMBNAIL = 96
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 80em; margin: 2em auto; padding: 0 1em }
div { overflow-x: auto; margin: 1em 0 }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .2em .6em; border-bottom: 1px solid #ddd; text-align: left; white-space: nowrap }
img { max-width: 100%; margin: .5em 0; vertical-align: top }
p { overflow-wrap: anywhere }
summary { cursor: pointer; font-weight: 600; padding: .2em 0 }
.row { display: flex; flex-wrap: wrap; gap: 0 2.5em; align-items: start; margin: 0 }
.matrix td { text-align: right }
figure { display: inline-block; width: 8.5em; margin: 0 .5em 1em 0; vertical-align: top }
figure img { width: 96px; image-rendering: pixelated }
figcaption { font-size: 13px; overflow-wrap: anywhere }
"""


def document(title: str, parts: Iterable[str]) -> bytes:
    head = (
        f"<!doctype html><html lang=en><meta charset=utf-8>{tag('title', title)}"
        f"<meta name=viewport content='width=device-width'><style>{_STYLE}</style>"
    )
    return "\n".join([head, tag("h1", title), *parts, "</html>"]).encode()


def escape(text: str) -> str:
    return html.escape(printable(text))


def tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row holds the headings."""
    lines = (
        f"<tr>{''.join(tag('td' if number else 'th', cell) for cell in row)}</tr>"
        for number, row in enumerate(rows)
    )
    return f"<div><table>{''.join(lines)}</table></div>"


def image(png: bytes, description: str) -> str:
    encoded = base64.b64encode(png).decode()
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{encoded}">'


def figure(pixels: NDArray[np.uint8], description: str, caption: str) -> str:
    picture, png = Image.fromarray(pixels), io.BytesIO()
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    picture.save(png, "png")
    return f"<figure>{image(png.getvalue(), description)}{tag('figcaption', caption)}</figure>"
