"""Escaping for Markdown and LaTeX, so that users' text is never interpreted as markup."""

import re
from collections.abc import Sequence

from pylatexenc.latexencode import unicode_to_latex
from tabulate import tabulate

from fedmaf_flwr.text import escape_text

_MARKDOWN_SYNTAX = re.compile(
    r"[\\`*\[\]<>|~$]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # An underscore inside a word is not emphasis.
    r"|&(?=#?\w+;)"  # An entity.
    r"|(?<!\S)#|^[-+=](?= )"  # A heading or a list item.
)
# pdflatex's T1 fonts cover these. Other scripts need packages that a document may lack.
_LATEX_TEXT = re.compile(r"[ -~À-ÖØ-öø-ĥĨ-ķĹ-ľŁ-ňŌ-ťŨ-žα-ξπ-ωΓΔΘΛΞΠΣΦΨΩ±×°–—‘’“”…−≤≥∞]")


def escape_markdown(value: object) -> str:
    """Return `value` as one line of Markdown that renders as its literal text."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", _convert_to_line(value))


def escape_latex(value: object) -> str:
    """Return `value` as one LaTeX group. A character that pdflatex lacks becomes `<U+XXXX>`."""
    text = "".join(
        character if _LATEX_TEXT.match(character) else f"<U+{ord(character):04X}>"
        for character in _convert_to_line(value)
    )
    return f"{{{unicode_to_latex(text)}}}"


def format_markdown_table(rows: Sequence[Sequence[object]]) -> str:
    """Format `rows`, the first of which holds the headings, with every cell escaped."""
    headings, *body = ([escape_markdown(cell) for cell in row] for row in rows)
    return tabulate(body, headings, tablefmt="github", disable_numparse=True)


def _convert_to_line(value: object) -> str:
    return escape_text(re.sub(r"[ \t\r\n]+", " ", str(value)).strip(" "))
