"""Escaping of user-supplied text, such as file names, for terminals and text files."""

import re

# Python decodes each non-UTF-8 byte of a file name to a surrogate, which no encoding accepts.
SURROGATE_PATTERN = re.compile(r"[\ud800-\udfff]")
# Also control characters other than tab and line feed, and bidirectional overrides.
_UNPRINTABLE_PATTERN = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_text(text: str) -> str:
    r"""Return `text` as one printable line, with escapes such as `\xe9`, `\x1b` and `\x0a`."""
    return escape_multiline_text(text).replace("\n", r"\x0a").replace("\t", r"\x09")


def escape_multiline_text(text: str) -> str:
    """Escape the undecodable bytes and control characters of `text`, except tabs and line feeds."""
    return _UNPRINTABLE_PATTERN.sub(lambda match: escape_character(match[0]), text)


def escape_character(character: str) -> str:
    """Return the backslash escape of `character`, or of the byte that a surrogate represents."""
    code_point = ord(character)
    if 0xDC80 <= code_point <= 0xDCFF:
        code_point -= 0xDC00
    return rf"\x{code_point:02x}" if code_point < 0x100 else rf"\u{code_point:04x}"
