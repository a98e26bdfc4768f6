"""Escaping of control characters, so that text from the user's data is safe to print."""

import re

# C0, DEL and C1; the line and paragraph separators; bidirectional overrides and isolates.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """Return `text` on one line, with each control character as its Python escape sequence."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_lines(text: str) -> str:
    """Return `text` with its line feeds, and with every other control character escaped."""
    return "\n".join(map(escape_controls, text.split("\n")))
