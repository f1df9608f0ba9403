"""The commands that communicate with a running hub, through its job queue."""

import json
import time
import uuid
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from fedmaf_flwr.errors import InputError, RunError
from fedmaf_flwr.hub.directory import HubDirectory
from fedmaf_flwr.hub.job_queue import POLL_SECONDS, HubJob, JobQueue, check_strategy_directory
from fedmaf_flwr.image_io.spreadsheet import read_text
from fedmaf_flwr.networking import keys
from fedmaf_flwr.networking.directories import is_service_running
from fedmaf_flwr.scans.identifiers import make_natural_sort_key
from fedmaf_flwr.server.checkpoint import CHECKPOINT_FILE, read_progress
from fedmaf_flwr.server.events import Event
from fedmaf_flwr.storage.formats import read_json
from fedmaf_flwr.terminal import print_text

# Each real site has its own patients and its own machine.
_SIMULATION_KEYS = (
    *("labels", "label_source", "mask_values", "split", "partition", "sites", "alpha"),
    *("only_site", "missing_metadata", "cache_dir", "phantom", "holdout_site", "bootstrap_draws"),
    *("device", "precision", "threads", "ray", "attack"),
)
_RESPONSE_TIMEOUT_SECONDS = 120
_RENEWAL_WARNING_DAYS = 30


def submit_run(
    hub: HubDirectory,
    run_directory: Path,
    overrides: Sequence[str],
    config_dir: Path | None,
    sites: Sequence[str],
    force: bool,
) -> tuple[HubJob, bool]:
    """Queue a run on `hub`, and return its job and whether that job is new.

    It trains on `sites`, or on all, with `overrides` and the files in `config_dir`. With `force`
    it replaces the run in `run_directory` instead of resuming it.
    """
    from fedmaf_flwr.config.compose import load_config
    from fedmaf_flwr.orchestration.run_directory import read_stored_config
    from fedmaf_flwr.orchestration.strategy_loading import load_strategy
    from fedmaf_flwr.server.masked_round import select_masked_strategy
    from fedmaf_flwr.tracking.tracker import check_backend_installed

    check_strategy_directory(config_dir)
    queue = JobQueue(hub.path)
    stored_config = None if force else read_stored_config(run_directory)
    ignored = [
        override
        for override in overrides
        if override.partition("=")[0].partition(".")[0] in _SIMULATION_KEYS
    ]
    is_masked = stored_config.secure_aggregation if stored_config else True
    used = [override for override in overrides if override not in ignored]
    config = load_config(
        [f"secure_aggregation={is_masked}", *used],
        config_dir=config_dir,
        stored=stored_config,
    )
    loaded = load_strategy(config.strategy, config_dir)
    if loaded.strategy.pools_sites:
        raise InputError(
            f"'strategy={config.strategy['name']}' pools the patients, which only a simulation "
            "can. To train one hospital alone, use strategy=fedavg and --site NAME."
        )
    if config.secure_aggregation:
        select_masked_strategy(loaded.strategy)
    check_backend_installed(config.tracking)
    check_hub_ready(hub, () if stored_config else sites)
    if ignored:
        print_text(
            f"Warning: each site sets its own data and machine. Ignored: {' '.join(ignored)}"
        )
    job = HubJob(
        id=uuid.uuid4().hex,
        out=run_directory,
        config=config.model_copy(update={"strategy": loaded.settings}),
        config_dir=config_dir,
        sites=tuple(sorted(set(sites), key=make_natural_sort_key)),
        force=force,
    )
    queued = queue.submit_job(job)
    return queued, queued.id == job.id


def run_query(
    hub: HubDirectory,
    model_directory: Path | None,
    output_directory: Path,
    sites: Sequence[str],
    force: bool,
) -> None:
    """Have `hub` evaluate `model_directory` at `sites`, or without a model describe their data.

    The results are printed and go to `output_directory`, replacing earlier ones only if `force`.
    """
    from fedmaf_flwr.config.compose import load_config
    from fedmaf_flwr.report.console import build_console_table, print_headline_metrics
    from fedmaf_flwr.report.site_pages import build_statistics_table
    from fedmaf_flwr.terminal import create_console

    check_hub_ready(hub, sites)
    job = HubJob(
        id=uuid.uuid4().hex,
        out=output_directory,
        config=load_config(["train.batch_size=1"]),  # A site estimates its memory from this.
        config_dir=None,
        sites=tuple(sorted(set(sites), key=make_natural_sort_key)),
        force=force,
        kind="evaluate" if model_directory else "describe",
        model=model_directory,
    )
    queued = JobQueue(hub.path).submit_job(job)
    follow_job(hub, queued, cancel_on_interrupt=queued.id == job.id)
    summary = read_json(output_directory / "summary.json")
    if model_directory:
        print_headline_metrics(summary)
    else:
        create_console().print(build_console_table(build_statistics_table(summary["sites"])))
    print_text(f"Report: {output_directory / 'report.html'}")


def check_hub_ready(hub: HubDirectory, sites: Sequence[str]) -> None:
    """Refuse a job unless `hub` is running, has sites, and has admitted all of `sites`."""
    for name in sites:
        hub.check_admitted(name)
    if not hub.read_site_keys():
        raise InputError("The hub has no sites. Admit some with `fedmaf hub admit`.")
    if not is_service_running(hub.path):
        raise InputError("The hub is not running. Start it with `fedmaf hub start`.")


def follow_job(hub: HubDirectory, job: HubJob, *, cancel_on_interrupt: bool) -> None:
    """Display the events of `job` on `hub` until it ends, and raise unless it finished.

    With `cancel_on_interrupt`, Ctrl-C cancels the job too.
    """
    from fedmaf_flwr.orchestration.progress_display import open_progress_display

    queue, event = JobQueue(hub.path), Event(kind="stage")
    try:
        with open_progress_display() as display_event:
            for event in queue.follow_events(job):
                display_event(event)
    except KeyboardInterrupt:
        if cancel_on_interrupt:
            _cancel_and_wait(queue, job)
        raise
    if event.kind == "refused":
        raise InputError(event.text)
    if event.kind == "failed":
        raise RunError(event.text)
    if event.kind != "finished":
        raise RunError("The hub was stopped." if queue.read_job() else "It was cancelled.")


def print_run_result(run_directory: Path) -> None:
    """Print the metrics of the finished run in `run_directory`."""
    from fedmaf_flwr.orchestration.progress_display import print_result
    from fedmaf_flwr.orchestration.summary import read_summary

    if summary := read_summary(run_directory):
        print_result(summary, run_directory / "report.html")


def cancel_job(hub: HubDirectory) -> None:
    """Cancel the job of `hub`, and wait until the hub has stopped executing it."""
    queue = JobQueue(hub.path)
    if job := queue.read_job():
        _cancel_and_wait(queue, job)
    print_text(f"Cancelled the run in '{job.out}'." if job else "The hub has no run.")


def _cancel_and_wait(queue: JobQueue, job: HubJob) -> None:
    queue.replace_job(job, None)
    _wait_until(lambda: queue.read_status().job != job.id)


def stop_hub(hub: HubDirectory) -> None:
    """Stop the process of `hub`, and wait until it has exited."""
    if not is_service_running(hub.path):
        print_text("The hub is not running.")
        return
    queue = JobQueue(hub.path)

    def request_stop() -> bool:
        queue.stop_file.touch()  # Repeated, because a hub that is starting removes the file.
        return not is_service_running(hub.path)

    _wait_until(request_stop)
    print_text(
        "The hub has stopped." + " Its run resumes at the next start." * bool(queue.read_job())
    )


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _RESPONSE_TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise RunError(
                f"The hub has not responded in {_RESPONSE_TIMEOUT_SECONDS} s. See its hub.log."
            )
        time.sleep(POLL_SECONDS)


def print_status(hub: HubDirectory, as_json: bool) -> None:
    """Print the state of `hub`, its certificate, its run and its sites, as JSON if `as_json`."""
    queue, expiry_time = JobQueue(hub.path), keys.get_expiry_time(read_text(hub.identity_file))
    online, is_running, run = queue.read_status().online, is_service_running(hub.path), None
    if job := queue.read_job():
        has_started = (job.out / CHECKPOINT_FILE).exists() and not job.force
        round_count = len(read_progress(job.out).rounds) if has_started else 0
        planned_count = job.config.rounds if job.kind == "run" else 0
        run = {"out": str(job.out), "rounds_run": round_count, "rounds": planned_count}
    sites = {
        name: {"online": name in online, "key": keys.compute_key_fingerprint(key)}
        for name, key in hub.read_site_keys().items()
    }
    address = hub.build_invitation().address
    if as_json:
        status = {"running": is_running, "address": address, "sites": sites, "run": run}
        print(json.dumps(status | {"certificate_expires": expiry_time.isoformat()}, indent=2))
        return
    expires_soon = (expiry_time - datetime.now(UTC)).days < _RENEWAL_WARNING_DAYS
    print_text(f"Hub: {'running' if is_running else 'not running'}, for {address}")
    print_text(
        f"Certificate: valid until {expiry_time:%Y-%m-%d}"
        + (". Run `fedmaf hub renew`." if expires_soon else "")
    )
    if job and job.kind != "run":
        print_text(f"Run: `hub {job.kind}`, into {job.out}")
    elif run:
        print_text(f"Run: {run['rounds_run']} of {run['rounds']} rounds, in {run['out']}")
    else:
        print_text("Run: none")
    print_text("Sites:" if sites else "Sites: none")
    for name, site in sites.items():
        state = "online" if site["online"] else "offline"
        print_text(f"  {name:{max(map(len, sites))}}  {state:7}  {site['key']}")
