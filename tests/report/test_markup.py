import pytest
from markdown_it import MarkdownIt

from fedmaf_flwr.report.markup import escape_latex, escape_markdown, format_markdown_table

MARKUP_SAMPLES = [
    "<img src=x>",
    "![a](b) [c](d)",
    "*a* __b__ _c_ `d` ~~e~~",
    "a|b \\| c\\",
    "&lt; &#60; A & B",
    "# heading #",
    "- item",
    "> quote",
    "trimmed_mean",
]


def parse_inline_tokens(markdown):
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    return [token.children for token in tokens if token.type == "inline"]


@pytest.mark.parametrize("text", MARKUP_SAMPLES)
def test_escape_markdown_renders_as_the_literal_text(text):
    paragraph = parse_inline_tokens(escape_markdown(text))
    table = parse_inline_tokens(format_markdown_table([[text, "x"], [text, "007"]]))
    for (token,), expected in zip(
        [*paragraph, *table], [text, text, "x", text, "007"], strict=True
    ):
        assert token.type == "text"
        assert token.content == expected


def test_escape_markdown_unprintable_name_becomes_one_visible_line():
    assert escape_markdown("caf\udce9\x1b[2J\n\n# x") == r"caf\\xe9\\x1b\[2J \# x"


def test_escape_latex_commands_and_other_scripts_become_ascii_text():
    assert escape_latex(r"\input{x} 5% $_#&") == r"{{\textbackslash}input\{x\} 5\% \$\_\#\&}"
    escaped = escape_latex("北京 Жук α é \udce9 \x00")
    assert escaped.isascii()
    assert escaped.isprintable()
    assert "U+5317" in escaped
    assert r"\alpha" in escaped
