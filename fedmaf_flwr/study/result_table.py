"""A table of results, and its Markdown, CSV and LaTeX files."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pandas as pd

from fedmaf_flwr.report.formatting import UNDEFINED
from fedmaf_flwr.report.markup import escape_latex, escape_markdown, format_markdown_table
from fedmaf_flwr.storage.files import write_csv, write_text
from fedmaf_flwr.text import escape_text

MISSING = "missing"
LATEX_PACKAGES = r"\usepackage[T1]{fontenc}\usepackage{booktabs,graphicx,textcomp}"


@dataclass(frozen=True)
class NumericCell:
    mean: float
    standard_deviation: float | None  # Over seeds.
    interval: tuple[float, float] | None  # Over patients.
    seed_count: int | None
    decimal_places: int = 3
    has_fewer_seeds: bool = False  # True if other seeds of its row leave the value undefined.

    @classmethod
    def from_values(
        cls,
        values: Sequence[float],
        interval: tuple[float, float] | None,
        row_seed_count: int | None,
        decimal_places: int = 3,
    ) -> Self:
        """Summarize `values`, one per seed. `row_seed_count` is None if seeds do not apply.

        `interval` is the confidence interval, if any. Numbers are shown to `decimal_places`.
        """
        seed_count = len(values) if row_seed_count else None
        return cls(
            mean=statistics.fmean(values),
            standard_deviation=statistics.stdev(values) if len(values) > 1 else None,
            interval=interval,
            seed_count=seed_count,
            decimal_places=decimal_places,
            has_fewer_seeds=seed_count != row_seed_count,
        )

    @property
    def mean_text(self) -> str:
        text = f"{self.mean:.{self.decimal_places}f}"
        if self.standard_deviation is not None:
            text += f" ± {self.standard_deviation:.{self.decimal_places}f}"
        return f"{text}, n = {self.seed_count}" if self.has_fewer_seeds else text

    @property
    def interval_text(self) -> str:
        return "({:.3f}, {:.3f})".format(*self.interval) if self.interval else ""

    def __str__(self) -> str:
        return f"{self.mean_text} {self.interval_text}".strip()

    def build_csv_fields(self, heading: str) -> dict[str, object]:
        """Return the five CSV columns of the cell, whose names start with `heading`."""
        low, high = self.interval or (None, None)
        return {
            heading: self.mean,
            f"{heading} SD": self.standard_deviation,
            f"{heading} low": low,
            f"{heading} high": high,
            f"{heading} seeds": self.seed_count,
        }


Cell = NumericCell | str
TableRow = dict[str, Cell]  # By heading.


@dataclass(frozen=True)
class ResultTable:
    title: str
    rows: list[TableRow]
    caption: str  # The data, the patients and the main settings.
    notes: list[str]
    has_results: bool

    @property
    def headings(self) -> list[str]:
        return list(dict.fromkeys(heading for row in self.rows for heading in row))

    @property
    def cells(self) -> list[list[Cell]]:
        headings = self.headings
        return [[row.get(heading, UNDEFINED) for heading in headings] for row in self.rows]

    def write_files(self, directory: Path, name: str, footnotes: Sequence[str]) -> None:
        """Write `name`.md, .tex and .csv in `directory`. `footnotes` follow the caption."""
        paragraphs = [self.caption, *self.notes, *footnotes]
        write_text(directory / f"{name}.md", self._format_markdown(paragraphs))
        write_text(directory / f"{name}.tex", self._format_latex(paragraphs))
        records = [_build_csv_record(row) for row in self.rows]
        # A row of unfinished runs lacks the SD and interval columns, so it cannot set the order.
        widest_first = sorted(records, key=len, reverse=True)
        columns = dict.fromkeys(column for record in widest_first for column in record)
        write_csv(directory / f"{name}.csv", list(columns), (columns | row for row in records))

    def _format_markdown(self, paragraphs: Sequence[str]) -> str:
        table = format_markdown_table([self.headings, *self.cells])
        blocks = [f"# {escape_markdown(self.title)}", table, *map(escape_markdown, paragraphs)]
        return "\n\n".join(blocks) + "\n"

    def _format_latex(self, paragraphs: Sequence[str]) -> str:
        frame = pd.DataFrame(self.cells, columns=self.headings)
        styler = frame.style.hide().format(escape_latex).format_index(escape_latex, axis="columns")
        tabular = styler.to_latex(hrules=True, column_format="l" * len(self.headings))
        # LaTeX numbers the tables itself.
        title = re.sub(r"^Table [0-9]+: (.)", lambda match: match[1].upper(), self.title)
        footer = escape_latex(" ".join(paragraphs))
        lines = [
            f"% Needs {LATEX_PACKAGES}",
            r"\begin{table*}[htbp]\centering",
            rf"\caption{escape_latex(title)}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            tabular.rstrip() + "}",
            rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize {footer}}}",
            r"\end{table*}",
        ]
        return "\n".join(lines) + "\n"


def _build_csv_record(row: TableRow) -> dict[str, object]:
    record: dict[str, object] = {}
    for heading, cell in row.items():
        if isinstance(cell, NumericCell):
            record |= cell.build_csv_fields(escape_text(heading))
        else:
            record[escape_text(heading)] = None if cell == UNDEFINED else escape_text(cell)
    return record
