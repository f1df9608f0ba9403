"""`fedmaf hub`: the coordinator's commands. Imports are deferred, so that --help is fast."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedmaf_flwr.cli.options import (
    TYPER_SETTINGS,
    ConfigDirectoryOption,
    JsonOption,
    OverridesArgument,
    resolve_optional_path,
    set_private_umask,
)
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.storage.paths import resolve_user_path
from fedmaf_flwr.terminal import print_text

if TYPE_CHECKING:
    from fedmaf_flwr.hub.directory import CertificateFiles, HubDirectory

app = typer.Typer(
    help="Coordinate a federation of real hospitals.", callback=set_private_umask, **TYPER_SETTINGS
)

HubArgument = Annotated[str, typer.Argument(metavar="HUB", help="The hub's directory.")]
CertificateOption = Annotated[
    str | None, typer.Option(metavar="FILE", help="Your own certificate and its chain, as PEM.")
]
KeyOption = Annotated[str | None, typer.Option(metavar="FILE", help="Its private key.")]
CaOption = Annotated[str | None, typer.Option(metavar="FILE", help="The CA that signed it.")]
OutputOption = Annotated[str, typer.Option(metavar="DIR", help="The directory for the results.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace the results in --out.")]
SitesOption = Annotated[
    list[str] | None,
    typer.Option("--site", metavar="NAME", help="Repeat it to name the sites. By default, all."),
]


@app.command("init")
def create_hub(
    directory: HubArgument,
    host: Annotated[str, typer.Option(help="The name or address at which sites reach it.")],
    port: Annotated[int, typer.Option(help="The only port that it opens.")] = 8443,
    certificate: CertificateOption = None,
    key: KeyOption = None,
    ca: CaOption = None,
) -> None:
    """Create a hub's directory, with a certificate and an invitation."""
    from fedmaf_flwr.hub.directory import HubDirectory

    files = _collect_certificate_files(certificate, key, ca)
    hub = HubDirectory.create_new(resolve_user_path(directory), host, port, files)
    _print_invitation(hub, hub.invitation_file)


@app.command("invite")
def write_invitation(
    directory: HubArgument,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Write a copy here.")] = None,
) -> None:
    """Write the invitation: the hub's address and its CA."""
    hub = _open_hub(directory)
    path = _choose_output_file(out, hub.invitation_file)
    hub.write_invitation(path)
    _print_invitation(hub, path)


@app.command("admit")
def admit_site(
    directory: HubArgument,
    key: Annotated[str, typer.Argument(metavar="SITE.PUB", help="The site's public key.")],
    name: Annotated[str | None, typer.Option(help="By default, the name in that file.")] = None,
) -> None:
    """Admit a site. It takes effect at once in a running hub."""
    from fedmaf_flwr.networking.keys import compute_key_fingerprint

    hub = _open_hub(directory)
    name = hub.admit_site(resolve_user_path(key), name)
    fingerprint = compute_key_fingerprint(hub.read_site_keys()[name])
    print_text(f"Admitted {name}. Have the site confirm its key: {fingerprint}")


@app.command("remove")
def remove_site(
    directory: HubArgument, name: Annotated[str, typer.Argument(help="The site's name.")]
) -> None:
    """Remove a site. It takes effect at once in a running hub."""
    _open_hub(directory).remove_site(name)
    print_text(f"Removed {name}.")


@app.command("roster")
def write_roster(
    directory: HubArgument,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Write it here instead.")] = None,
) -> None:
    """Write the admitted sites' public keys, which each site pins for secure aggregation."""
    from fedmaf_flwr.networking.roster import describe_roster, format_roster
    from fedmaf_flwr.storage.files import write_text

    hub = _open_hub(directory)
    if not (roster := hub.read_site_keys()):
        raise InputError("The hub has no sites. Admit some with `fedmaf hub admit`.")
    path = _choose_output_file(out, hub.path / "roster.pub")
    write_text(path, format_roster(roster))
    print(f"Send each site '{path}', for `fedmaf site pin`.\n{describe_roster(roster)}")


@app.command("start")
def start_hub(directory: HubArgument) -> None:
    """Run the hub until it is stopped. An unfinished run resumes."""
    hub = _open_hub(directory)
    from fedmaf_flwr.hub.service import serve_hub

    serve_hub(hub)


@app.command("run")
def start_run(
    directory: HubArgument,
    out: Annotated[str, typer.Option(metavar="DIR", help="The run's directory.")],
    overrides: OverridesArgument = None,
    sites: SitesOption = None,
    config_dir: ConfigDirectoryOption = None,
    force: ForceOption = False,
    detach: Annotated[bool, typer.Option("--detach", help="Return at once.")] = False,
) -> None:
    """Train across the admitted sites. The same command resumes or follows a run."""
    from fedmaf_flwr.cli import hub_jobs

    hub, run_directory = _open_hub(directory), resolve_user_path(out)
    job, is_new = hub_jobs.submit_run(
        hub, run_directory, overrides or [], resolve_optional_path(config_dir), sites or [], force
    )
    if detach:
        print_text("The hub has the run. `fedmaf hub status` shows its progress.")
    else:
        hub_jobs.follow_job(hub, job, cancel_on_interrupt=is_new)
        hub_jobs.print_run_result(run_directory)


@app.command("describe")
def describe_sites(
    directory: HubArgument, out: OutputOption, sites: SitesOption = None, force: ForceOption = False
) -> None:
    """Collect the sites' counts, prevalences and intensity histograms."""
    from fedmaf_flwr.cli import hub_jobs

    hub_jobs.run_query(_open_hub(directory), None, resolve_user_path(out), sites or [], force)


@app.command("evaluate")
def evaluate_at_sites(
    directory: HubArgument,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model's or a run's directory.")],
    out: OutputOption,
    sites: SitesOption = None,
    force: ForceOption = False,
) -> None:
    """Collect a saved model's metrics on each site's test patients, with no training."""
    from fedmaf_flwr.cli import hub_jobs

    hub, model_directory = _open_hub(directory), resolve_user_path(model)
    hub_jobs.run_query(hub, model_directory, resolve_user_path(out), sites or [], force)


@app.command("status")
def show_status(directory: HubArgument, as_json: JsonOption = False) -> None:
    """Show the hub, its sites and its run."""
    from fedmaf_flwr.cli import hub_jobs

    hub_jobs.print_status(_open_hub(directory), as_json)


@app.command("cancel")
def cancel_job(directory: HubArgument) -> None:
    """End the run and the sites' work on it. Finished rounds are kept."""
    from fedmaf_flwr.cli import hub_jobs

    hub_jobs.cancel_job(_open_hub(directory))


@app.command("stop")
def stop_hub(directory: HubArgument) -> None:
    """Stop the hub and the sites' work. The run resumes at the next start."""
    from fedmaf_flwr.cli import hub_jobs

    hub_jobs.stop_hub(_open_hub(directory))


@app.command("renew")
def renew_certificate(
    directory: HubArgument,
    certificate: CertificateOption = None,
    key: KeyOption = None,
    ca: CaOption = None,
) -> None:
    """Replace the hub's certificate. It is used from the next start."""
    hub = _open_hub(directory)
    old_invitation = hub.invitation_file.read_bytes() if hub.invitation_file.exists() else b""
    hub.renew_certificate(_collect_certificate_files(certificate, key, ca))
    print_text("Renewed. Restart the hub to use the new certificate.")
    if hub.invitation_file.read_bytes() != old_invitation:
        print_text(f"Every site needs the new '{hub.invitation_file}', and a restart.")


def _open_hub(directory: str) -> HubDirectory:
    from fedmaf_flwr.hub.directory import HubDirectory

    return HubDirectory.from_existing(resolve_user_path(directory))


def _choose_output_file(out: str | None, default_path: Path) -> Path:
    path = resolve_optional_path(out) or default_path
    if path.exists() and path != default_path:
        raise InputError(f"'{path}' exists already. Name a new file.")
    return path


def _collect_certificate_files(
    certificate: str | None, key: str | None, ca: str | None
) -> CertificateFiles | None:
    from fedmaf_flwr.hub.directory import CertificateFiles

    if certificate and key:
        paths = (resolve_user_path(certificate), resolve_user_path(key))
        return CertificateFiles(*paths, resolve_optional_path(ca))
    if certificate or key or ca:
        raise InputError("Your own certificate needs both --certificate and --key.")
    return None


def _print_invitation(hub: HubDirectory, path: Path) -> None:
    from fedmaf_flwr.networking.keys import compute_ca_fingerprint

    invitation = hub.build_invitation()
    print_text(f"Send each site '{path}'. It contains no secret.")
    print_text(f"Address: {invitation.address}\nCA: {compute_ca_fingerprint(invitation.authority)}")
