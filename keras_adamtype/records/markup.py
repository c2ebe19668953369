"""Text and pictures for TensorBoard and notebooks. Users' names stay plain text."""

import html
import io
import re
from collections.abc import Iterable

from PIL import Image, ImageDraw, ImageFont

from keras_adamtype.records.point import Finding

TITLE = "How much of the targets a linear probe can read"
_LINE, _BAR, _MARGIN, _TEXT = 30, 420, 16, 16  # pixels
_KEPT, _AT_FAULT, _FIRST, _INK = "#4477aa", "#cc3311", "#bbbbbb", "#222222"


def escape(text: str) -> str:
    """Return `text` with all that could be markup as HTML character references."""
    # An underscore inside a word is not markup, and most layer names have one.
    markup = r"[\\`*\[\]<>&|#!~\r\n]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", text)


def as_html(text: str) -> str:
    """Return the text escaped for HTML, with what is in backticks as code."""
    parts = html.escape(text).split("`")
    return "".join(f"<code>{x}</code>" if i % 2 else x for i, x in enumerate(parts))


def findings_as_html(findings: Iterable[Finding]) -> str:
    """Return the findings as an HTML list, for a notebook."""
    items = "".join(
        f"<li><b>{html.escape(f.heading)}</b> {as_html(f.message)} "
        f"{as_html(f.advice)}</li>"
        for f in findings
    )
    return f"<ul>{items}</ul>"


def scores_as_png(
    scores: dict[str, float], first: dict[str, float], at_fault: list[str]
) -> bytes:
    """Draw the linear probes' scores as bars.

    Args:
        scores: From 0 to 1, by the name of each layer.
        first: The scores with the first weights, if they were measured.
        at_fault: The layers to draw in red.
    """
    font = ImageFont.load_default(_TEXT)
    left = int(max(map(font.getlength, scores))) + 2 * _MARGIN
    size = left + _BAR + 4 * _MARGIN, _LINE * (len(scores) + 2 + bool(first))
    image = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    draw.text((_MARGIN, _MARGIN / 2), TITLE, _INK, font)
    for line, (name, score) in enumerate(scores.items()):
        top, colour = _LINE * (line + 1.3), _AT_FAULT if name in at_fault else _KEPT
        end, middle = left + _BAR * score, top + 9
        ink = _AT_FAULT if name in at_fault else _INK
        draw.text((left - _MARGIN / 2, middle), name, ink, font, "rm")
        draw.rectangle((left, top, end + 1, top + 17), colour)
        draw.text((end + _MARGIN / 2, middle), f"{score:.0%}", ink, font, "lm")
        if name in first:
            draw.rectangle(
                (left, top + 19, left + _BAR * first[name], top + 23), _FIRST
            )
    if first:
        legend = "Grey: with the first weights"
        draw.text((left, size[1] - _MARGIN), legend, "#777777", font, "lm")
    with io.BytesIO() as file:
        image.save(file, "png")
        return file.getvalue()
