"""Terminal output that is safe for any text and in any locale."""

import codecs
import io
import sys
import unicodedata
from typing import Any

from rich.console import Console
from rich.text import Text

from fedmaf_flwr.text import escape_character, escape_multiline_text

_ERROR_HANDLER = "fedmaf-transliterate"
_ASCII_SYMBOLS = {"±": "+/-", "×": "x", "–": "-", "—": "-", "…": "...", "≤": "<=", "≥": ">="}


def _transliterate_character(character: str) -> str:
    if "α" <= character <= "ω":
        return unicodedata.name(character).split()[-1].lower()
    return _ASCII_SYMBOLS.get(character) or escape_character(character)


def _handle_encoding_error(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return "".join(map(_transliterate_character, error.object[error.start : error.end])), error.end


codecs.register_error(_ERROR_HANDLER, _handle_encoding_error)


class _EscapingConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        encoded = escape_multiline_text(text).encode(self.encoding, _ERROR_HANDLER)
        return super().render_str(encoded.decode(self.encoding), **options)


def create_console(*, stderr: bool = False) -> Console:
    """Return a console on standard output, or on standard error if `stderr` is set.

    It interprets no markup, escapes control characters, and never wraps a line inside a path.
    """
    return _EscapingConsole(
        markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr
    )


def print_text(text: str) -> None:
    """Print `text` to standard output with its control characters escaped."""
    print(escape_multiline_text(text), flush=True)


def configure_standard_streams() -> None:
    """Transliterate characters that the locale cannot encode, instead of raising an error."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_ERROR_HANDLER)
