"""`fedmaf check`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedmaf_flwr.config.compose import load_restricted_config
from fedmaf_flwr.config.schema import Config, LabelSettings
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.inspection.audit import DataAudit, audit_data
from fedmaf_flwr.report.statements import describe_data, group_exclusions
from fedmaf_flwr.storage.output_directory import stage_output_file
from fedmaf_flwr.terminal import create_console

_MAX_LISTED_SERIES = 10


def check_data(
    data_path: Path, overrides: Sequence[str], page_path: Path | None, as_json: bool
) -> None:
    """Print the audit of `data_path` under `overrides`, as text or, with `as_json`, as JSON.

    If `page_path` is given, a page of thumbnails is written there.
    """
    config = load_restricted_config(overrides, [*LabelSettings.model_fields, "cache_dir"], "check")
    if page_path is None:
        audit = _print_audit(data_path, config, as_json)
    else:
        from fedmaf_flwr.inspection.thumbnails import is_thumbnail_page, render_thumbnails

        with stage_output_file(page_path, force=True, is_legacy_file=is_thumbnail_page) as path:
            audit = _print_audit(data_path, config, as_json)
            path.write_text(render_thumbnails(audit), encoding="utf-8")
        create_console(stderr=as_json).print(f"\nThumbnails: {page_path}")
    if not audit.cohort.scans:
        raise InputError(f"'{data_path}' has no usable scan. docs/own-data.md lists the formats.")


def _print_audit(data_path: Path, config: Config, as_json: bool) -> DataAudit:
    audit = audit_data(data_path, config)
    if as_json:
        print(json.dumps(audit.summary, indent=2))
    else:
        create_console().print("\n".join(_format_summary(audit.summary)))
    return audit


def _format_summary(summary: Mapping[str, Any]) -> Iterator[str]:
    yield describe_data(summary)
    if summary["sheet"]:
        yield (
            f"Labels are from {summary['sheet']}. "
            f"Disagreements with the masks: {summary['label_disagreements']:,}."
        )
    yield f"\n{'':8}{'Found':>10}{'Used':>10}{'Excluded':>10}"
    for unit in ("scans", "slices"):
        counts = (f"{summary[column][unit]:>10,}" for column in ("found", "used", "left_out"))
        yield f"{unit.capitalize():8}{''.join(counts)}"
    series = [f"{scan_id}: {description}" for scan_id, description in summary["series"].items()]
    if (omitted_count := len(series) - _MAX_LISTED_SERIES) > 0:
        series[_MAX_LISTED_SERIES:] = [f"and {omitted_count:,} more, which --json lists"]
    sections = {
        "Series used": series,
        "Excluded": group_exclusions(summary["excluded"]),
        "Warnings": summary["warnings"],
        "Notes": summary["notes"],
    }
    for title, lines in sections.items():
        if lines:
            yield f"\n{title}"
            yield from (f"  {line}" for line in lines)
