"""`fedmaf site`: a hospital's commands. Imports are deferred, so that --help is fast."""

from typing import TYPE_CHECKING, Annotated

import typer

from fedmaf_flwr.cli.options import (
    TYPER_SETTINGS,
    LabelsOption,
    OverridesArgument,
    append_labels_override,
    set_private_umask,
)
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.storage.paths import resolve_user_path
from fedmaf_flwr.terminal import print_text
from fedmaf_flwr.text import escape_text

if TYPE_CHECKING:
    from fedmaf_flwr.site.directory import SiteDirectory

app = typer.Typer(
    help="Take part in a federation as a hospital.", callback=set_private_umask, **TYPER_SETTINGS
)

SiteArgument = Annotated[str, typer.Argument(metavar="SITE", help="The site's directory.")]
_MACHINE_KEYS = ("device", "precision", "threads", "cache_dir")
_REQUIRED_CHOICES = """\
The hospital must make two choices, and neither has a default.
  --privacy none                   Take part in runs without differential privacy too.
  --privacy patient --epsilon E    Only runs with differential privacy, up to a total ε of E.
  --privacy slice --epsilon E      The same for one slice, which protects a patient far less.
  --validation share               Share metrics and statistics, with no such guarantee.
  --validation keep                Share none. The hub selects its model without them."""


@app.command("init")
def create_site(
    directory: SiteArgument,
    invitation: Annotated[str, typer.Option(metavar="FILE", help="From the coordinator.")],
    data: Annotated[str, typer.Option(metavar="DIR", help="The hospital's scans.")],
    overrides: OverridesArgument = None,
    labels: LabelsOption = None,
    privacy: Annotated[
        str | None,
        typer.Option(metavar="none|patient|slice", help="The differential privacy to require."),
    ] = None,
    epsilon: Annotated[float | None, typer.Option(help="The budget over all runs.")] = None,
    validation: Annotated[
        str | None, typer.Option(metavar="share|keep", help="Whether the hub gets metrics.")
    ] = None,
    fewest_patients: Annotated[int, typer.Option(help="The minimum to train on.")] = 5,
    name: Annotated[str | None, typer.Option(help="By default, the directory's name.")] = None,
) -> None:
    """Create a site's directory, with its key and its policy."""
    if privacy not in ("none", "patient", "slice") or validation not in ("share", "keep"):
        raise InputError(_REQUIRED_CHOICES)
    from fedmaf_flwr.config.compose import load_restricted_config
    from fedmaf_flwr.config.schema import LabelSettings
    from fedmaf_flwr.networking import keys
    from fedmaf_flwr.networking.directories import validate_settings
    from fedmaf_flwr.networking.invitation import validate_site_name
    from fedmaf_flwr.site.directory import SiteDirectory, SiteSettings
    from fedmaf_flwr.site.policy import Policy

    choices: dict[str, object] = {
        "privacy": privacy,
        "epsilon": epsilon,
        "fewest_patients": fewest_patients,
        "share_validation": validation == "share",
        "share_test_metrics": validation == "share",
        "share_statistics": validation == "share" and privacy == "none",
    }
    policy = validate_settings(Policy, choices, "That policy")
    setting_keys = (*LabelSettings.model_fields, *_MACHINE_KEYS)
    config = load_restricted_config(
        append_labels_override(overrides, labels), (*setting_keys, "partition.file"), "a site"
    )
    path, data_directory = resolve_user_path(directory), resolve_user_path(data)
    if not data_directory.is_dir():
        raise InputError(f"--data '{data}' is not a directory. Check the path.")
    settings = SiteSettings(
        name=validate_site_name(name or path.name),
        data=data_directory,
        partition_file=config.partition.file,
        **{key: getattr(config, key) for key in setting_keys},
    )
    site = SiteDirectory.create_new(path, resolve_user_path(invitation), settings, policy)
    hub, public_key = site.read_invitation(), site.read_private_key().public_key()
    print_text(f"Policy: {policy}.\nSend the coordinator '{site.public_key_file}'.")
    print_text("Then compare these fingerprints over another channel, such as the telephone:")
    print_text(f"  This site's key: {keys.compute_key_fingerprint(public_key)}")
    print_text(f"  The CA of {hub.address}: {keys.compute_ca_fingerprint(hub.authority)}")


@app.command("pin")
def pin_roster(
    directory: SiteArgument,
    roster_file: Annotated[str, typer.Argument(metavar="ROSTER", help="From the coordinator.")],
) -> None:
    """Pin the other sites' public keys, for secure aggregation."""
    from fedmaf_flwr.networking.roster import describe_roster, read_roster

    site, roster = _open_site(directory), read_roster(resolve_user_path(roster_file))
    site.pin_roster(roster)
    print(f"Pinned:\n{describe_roster(roster)}")
    print("Compare these with the other hospitals' staff directly, not through the coordinator.")


@app.command("check")
def check_readiness(directory: SiteArgument) -> None:
    """Check the data, policy, certificate, connection and admission."""
    from fedmaf_flwr.site.readiness import check_site

    has_failed = False
    for result in check_site(_open_site(directory)):
        print_text(f"{result.status:10}{result.step:13}{escape_text(result.text)}".rstrip())
        has_failed |= result.status == "FAULT"
    if has_failed:
        raise InputError("The site is not ready. Fix each fault above, and check again.")


@app.command("start")
def start_site(directory: SiteArgument) -> None:
    """Take part in the hub's runs until stopped."""
    from fedmaf_flwr.site.service import serve_site

    serve_site(_open_site(directory))


@app.command("evaluate")
def evaluate_test_part(
    directory: SiteArgument,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model's or a run's directory.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The directory for the results.")],
    force: Annotated[bool, typer.Option("--force", help="Replace earlier results.")] = False,
) -> None:
    """Score a model on this site's test patients, whom no run trains or validates on."""
    site = _open_site(directory)
    from fedmaf_flwr.api.prediction import print_evaluation
    from fedmaf_flwr.config.compose import load_config
    from fedmaf_flwr.prediction.evaluate import evaluate_cohort
    from fedmaf_flwr.site.dataset import read_dataset

    dataset = read_dataset(site)
    if not (scans := dataset.parts["test"]):
        raise InputError(
            f"The site has no test patient ({dataset}). Add new patients to its data, of whom "
            "test_share in site.toml are drawn, or list some as `test` in its partition file."
        )
    settings = dataset.settings
    evaluation = evaluate_cohort(
        resolve_user_path(model),
        dataset.cohort.select_patients({scan.patient for scan in scans}),
        resolve_user_path(out),
        load_config([f"device={settings.device}", f"precision={settings.precision}"]),
        force=force,
        site_directory=site.path,
    )
    print_evaluation(evaluation)


def _open_site(directory: str) -> SiteDirectory:
    from fedmaf_flwr.site.directory import SiteDirectory

    return SiteDirectory.from_existing(resolve_user_path(directory))
