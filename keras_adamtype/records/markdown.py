"""Keeps users' names as text in TensorBoard's Markdown."""

import re


def escape(text: str) -> str:
    """Return `text` with all that could be markup as HTML character references."""
    # An underscore inside a word is not markup, and most layer names have one.
    markup = r"[\\`*\[\]<>&|#!~\r\n]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", text)
