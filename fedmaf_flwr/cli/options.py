"""Options and arguments that several commands share."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.storage.paths import resolve_user_path

TYPER_SETTINGS: dict[str, Any] = {
    "add_completion": False,
    "no_args_is_help": True,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,
}


def _resolve_overrides(overrides: list[str] | None) -> list[str]:
    from fedmaf_flwr.config.overrides import resolve_repeated_keys  # pydantic would slow --help.

    return resolve_repeated_keys(overrides or [])


OverridesArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...",
        help="Settings, such as strategy=fedavg rounds=10. See docs/configuration.md.",
        show_default=False,
        callback=_resolve_overrides,
    ),
]
DatasetsOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="DIR",
        help="A data set. Repeat it to make each one a site. Without it: the phantom.",
    ),
]
ConfigDirectoryOption = Annotated[
    str | None, typer.Option(metavar="DIR", help="Your own conf files and strategy code.")
]
LabelsOption = Annotated[
    str | None, typer.Option(metavar="SHEET", help="Labels by slice or by scan, in CSV or xlsx.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def set_private_umask() -> None:
    """Make every file that this process creates accessible to its owner only."""
    os.umask(0o077)


def append_labels_override(overrides: list[str] | None, labels: str | None) -> list[str]:
    """Return `overrides` with the value of the --labels option, `labels`, as a setting."""
    labels_overrides = [] if labels is None else [f"labels={labels}"]
    return _resolve_overrides([*(overrides or []), *labels_overrides])


def resolve_optional_path(path: str | None) -> Path | None:
    """Return the absolute form of `path`, or None if the option was not given."""
    return None if path is None else resolve_user_path(path)


def check_repeated_options(app: typer.Typer, arguments: Sequence[str]) -> None:
    """Raise InputError if `arguments` repeat a single-valued option of a command of `app`.

    The parser would keep the last value and drop the others.
    """
    command: Any = typer.main.get_command(app)
    remaining = list(arguments)
    while remaining and remaining[0] in getattr(command, "commands", ()):
        command = command.commands[remaining.pop(0)]
    parser = command.make_parser(typer.Context(command, resilient_parsing=True))
    _, _, parameters = parser.parse_args(remaining)
    for parameter, count in Counter(parameters).items():
        if count > 1 and not (parameter.multiple or parameter.is_flag):
            raise InputError(
                f"{parameter.opts[0]} is given {count} times, and takes one value. Give it once."
            )
