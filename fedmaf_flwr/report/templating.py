"""Rendering the templates. Every value is escaped, so users' text is never markup."""

from collections.abc import Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fedmaf_flwr.report import formatting, headline, statements
from fedmaf_flwr.report.markup import escape_markdown, format_markdown_table
from fedmaf_flwr.report.summary import EvaluationResults
from fedmaf_flwr.scans.subtypes import SUBTYPES
from fedmaf_flwr.text import escape_multiline_text


def render_summary(template_name: str, summary: EvaluationResults, **context: object) -> str:
    """Render `template_name` with `summary`, its overall metrics and any other `context`."""
    part = headline.get_scored_part(summary)
    return render_page(
        template_name,
        summary=summary,
        part=part,
        endpoints=summary[part] if part else None,
        headline_table=headline.build_headline_table(summary),
        **context,
    )


def render_page(template_name: str, **context: object) -> str:
    """Render the HTML or Markdown template `template_name` with the variables in `context`."""
    environment = _get_environment(is_html=template_name.endswith(".html"))
    # Control characters and undecodable bytes are never part of a template itself.
    return escape_multiline_text(environment.get_template(template_name).render(context))


@cache
def _get_environment(*, is_html: bool) -> Environment:
    environment = Environment(
        loader=PackageLoader("fedmaf_flwr.report"),
        autoescape=is_html,
        finalize=None if is_html else _escape_markdown_value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        format_label=formatting.format_label,
        format_number=formatting.format_number,
        format_count=formatting.format_count,
        format_quantity=formatting.format_quantity,
        format_markdown_table=_render_markdown_table,
    )
    environment.globals.update(
        statements=statements,
        headline=headline,
        format_interval=formatting.format_interval,
        SUBTYPES=SUBTYPES,
    )
    return environment


def _escape_markdown_value(value: object) -> object:
    return value if isinstance(value, Markup) else escape_markdown(value)


def _render_markdown_table(rows: Sequence[Sequence[object]]) -> Markup:
    return Markup(format_markdown_table(rows))
