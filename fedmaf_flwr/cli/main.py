"""The commands' options, and the mapping from errors to exit statuses."""

import gc
import sys
from typing import Annotated, NoReturn

import typer

from fedmaf_flwr.cli import hub, prediction, site, study
from fedmaf_flwr.cli.options import (
    TYPER_SETTINGS,
    ConfigDirectoryOption,
    DatasetsOption,
    JsonOption,
    LabelsOption,
    OverridesArgument,
    append_labels_override,
    check_repeated_options,
    resolve_optional_path,
)
from fedmaf_flwr.errors import InputError, RunError
from fedmaf_flwr.storage.paths import resolve_user_path
from fedmaf_flwr.terminal import configure_standard_streams, create_console

# At the default threshold, garbage collection takes a fifth of the time to import torch.
_GARBAGE_COLLECTION_THRESHOLD = 200_000

app = typer.Typer(
    help="Federated detection, subtyping and segmentation of intracranial haemorrhage on head CT.",
    **TYPER_SETTINGS,
)
app.add_typer(prediction.app)
app.add_typer(study.app, name="study")
app.add_typer(hub.app, name="hub")
app.add_typer(site.app, name="site")

DataArgument = Annotated[
    str, typer.Argument(metavar="DATA", help="A directory of DICOM, NIfTI or CT-ICH.")
]


@app.command("simulate")
def run_simulate_command(
    overrides: OverridesArgument = None,
    data: DatasetsOption = None,
    labels: LabelsOption = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="The run directory. For the demo: runs/demo.")
    ] = None,
    config_dir: ConfigDirectoryOption = None,
    force: Annotated[
        bool, typer.Option("--force", help="Start a new run that replaces the one in --out.")
    ] = False,
) -> None:
    """Train across simulated hospitals. The same command resumes a run."""
    from fedmaf_flwr.api import simulation

    overrides = append_labels_override(overrides, labels)
    simulation.simulate(data=data, out=out, overrides=overrides, config_dir=config_dir, force=force)


@app.command("check")
def run_check_command(
    data: DataArgument,
    overrides: OverridesArgument = None,
    labels: LabelsOption = None,
    thumbnails: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write an HTML page of slices and masks.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show what a data directory holds, what is excluded, and why."""
    from fedmaf_flwr.cli.check import check_data

    check_data(
        resolve_user_path(data),
        append_labels_override(overrides, labels),
        resolve_optional_path(thumbnails),
        as_json,
    )


@app.command("partitions")
def run_partitions_command(
    out: Annotated[
        str, typer.Option(metavar="DIR", help="The directory for the tables and split.json.")
    ],
    overrides: OverridesArgument = None,
    data: DatasetsOption = None,
    labels: LabelsOption = None,
    config_dir: ConfigDirectoryOption = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the tables of another split.")
    ] = False,
) -> None:
    """Show the split and the sites (Tables 3 and 4), with no training."""
    from fedmaf_flwr.cli.partitions import show_partitions
    from fedmaf_flwr.simulation.plan import SimulationJob

    show_partitions(
        SimulationJob.from_arguments(
            data, out, append_labels_override(overrides, labels), config_dir, force
        )
    )


@app.command("privacy")
def run_privacy_command(
    overrides: OverridesArgument = None,
    as_json: JsonOption = False,
    patient_slices: Annotated[
        int, typer.Option(min=1, max=1000, help="A patient's slices, for privacy=slice.")
    ] = 30,
    config_dir: ConfigDirectoryOption = None,
) -> None:
    """Show the ε of a plan, with no data. By default, the paper's: privacy=slice."""
    from fedmaf_flwr.cli.privacy import show_privacy

    show_privacy(overrides or [], resolve_optional_path(config_dir), patient_slices, as_json)


@app.command("contract")
def run_contract_command(
    overrides: OverridesArgument = None, config_dir: ConfigDirectoryOption = None
) -> None:
    """Check a strategy against the contract that every strategy must satisfy."""
    from fedmaf_flwr.config.compose import load_config
    from fedmaf_flwr.federation.contract import CLAUSES, check_contract
    from fedmaf_flwr.orchestration.strategy_loading import extend_import_path, load_strategy

    config_directory = resolve_optional_path(config_dir)
    config = load_config(overrides or [], config_dir=config_directory)
    with extend_import_path(config_directory):
        violations = check_contract(load_strategy(config.strategy, config_directory).strategy)
    for clause in CLAUSES:
        violation = violations.get(clause)
        create_console().print(f"FAIL  {clause}: {violation}" if violation else f"ok    {clause}")
    raise typer.Exit(1 if violations else 0)


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, which default to the process's.

    Exits with status 2 for invalid input, 1 for a failed run, and 130 for Ctrl-C.
    """
    gc.set_threshold(_GARBAGE_COLLECTION_THRESHOLD)
    configure_standard_streams()
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        check_repeated_options(app, arguments)
        app(arguments, prog_name="fedmaf")
    except InputError as error:
        _exit_with_message(2, f"Error: {error}")
    except OSError as error:
        if error.filename is None:
            raise
        _exit_with_message(2, f"Error: '{error.filename}' cannot be used: {error.strerror}.")
    except RunError as error:
        without_force = " without --force" if "--force" in arguments else ""
        _exit_with_message(
            1,
            f"The run failed. {error}\n"
            f"Finished rounds are kept, and the same command{without_force} resumes it.",
        )


def _exit_with_message(exit_status: int, message: str) -> NoReturn:
    create_console(stderr=True).print(message)
    sys.exit(exit_status)
