"""A hub and its sites on this machine, created and run with the commands that users type."""

import json
import os
import sys
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from functools import cache
from io import StringIO

import tomli_w
from hospital_files import generate_phantom_scans, write_nifti
from processes import ManagedProcess, find_free_port, wait_until

from fedmaf_flwr.cli.main import main
from fedmaf_flwr.site.audit import read_audit_entries
from fedmaf_flwr.site.directory import SiteDirectory

MARKER = "zqmarker"  # In every patient id and data path, so that a leak can be searched for.
TRAINING_COUNTS = {"north": 5, "south": 4, "west": 3}
SITES = tuple(TRAINING_COUNTS)
HELD_OUT_PARTS = ("validation", "validation", "test", "test")
SLICE_COUNT = 4
PROGRAM = (sys.executable, "-c", "from fedmaf_flwr.cli.main import main; main()")
_SHEET_HEADER = "scan,patient,subtype,age,sex"


def run_command(*arguments, status=0):
    """Run `fedmaf` in this process, check its exit status, and return its output."""
    output, umask = StringIO(), os.umask(0o022)
    try:
        with redirect_stdout(output), redirect_stderr(output):
            main(list(map(str, arguments)))
    except SystemExit as exit_request:
        assert status in (None, exit_request.code), output.getvalue()
    finally:
        os.umask(umask)
    return output.getvalue()


@cache
def _generate_scans():
    count = sum(TRAINING_COUNTS.values()) + len(SITES) * len(HELD_OUT_PARTS)
    return list(generate_phantom_scans(count, slices=SLICE_COUNT))


def write_hospitals(root):
    """Write each site's scans and sheet, and a partition file that a simulation can read too."""
    phantoms, partition_rows, all_rows = iter(_generate_scans()), ["patient,site,part"], []
    for site, training_count in TRAINING_COUNTS.items():
        directory, rows = root / "scans" / f"{MARKER} {site}", []
        for part in (*HELD_OUT_PARTS, *["train"] * training_count):
            subject, scan = next(phantoms)
            name = f"{MARKER}{subject.id}"
            write_nifti(directory / f"{name}.nii", scan)
            write_nifti(directory / f"{name}_mask.nii", scan, scan.mask)
            partition_rows.append(f"{name},{site},{part}")
            subtypes = " ".join(subject.subtypes) or "none"
            rows.append(f"{name},{name},{subtypes},{subject.age},{'FM'[subject.male]}")
        (directory / "labels.csv").write_text("\n".join([_SHEET_HEADER, *rows]))
        all_rows += rows
    (root / "scans/labels.csv").write_text("\n".join([_SHEET_HEADER, *all_rows]))
    (root / "partition.csv").write_text("\n".join(partition_rows))


class DeploymentFixture(ExitStack):
    """A hub that has admitted `sites`. Leaving the context kills the processes that it started."""

    def __init__(self, root, sites=SITES):
        super().__init__()
        self.root, self.hub, self.port, self.processes = root, root / "hub", find_free_port(), {}
        self.sites = sites
        write_hospitals(root)
        run_command("hub", "init", self.hub, "--host", "127.0.0.1", "--port", self.port)
        for name in sites:
            self.create_site(name, f"partition.file={root / 'partition.csv'}")
            run_command("hub", "admit", self.hub, root / name / "site.pub")
        run_command("hub", "roster", self.hub)
        for name in sites:
            run_command("site", "pin", root / name, self.hub / "roster.pub")

    def get_site(self, name):
        return SiteDirectory(self.root / name)

    def get_data_directory(self, name):
        return self.root / "scans" / f"{MARKER} {name if name in SITES else 'north'}"

    def create_site(self, name, *overrides, hub=None, data=None):
        run_command(
            *("site", "init", self.root / name, "--data", data or self.get_data_directory(name)),
            *("--invitation", (hub or self.hub) / "invitation.toml"),
            *("--privacy", "none", "--validation", "share", "threads=1", "device=cpu", *overrides),
        )
        self.set_policy(name)
        return self.get_site(name)

    def set_policy(self, name, **values):
        defaults = {
            "format": 1,
            "privacy": "none",
            "share_validation": True,
            "share_test_metrics": True,
            "share_statistics": True,
            "fewest_patients": 3,
            "min_cell_patients": 1,
            "allow_unmasked": True,
            "fewest_validation_patients": 2,
        }
        self.get_site(name).policy_file.write_text(tomli_w.dumps(defaults | values))

    def start_process(self, name, program=PROGRAM):
        command = [*program, "hub" if name == "hub" else "site", "start", self.root / name]
        self.processes[name] = self.enter_context(ManagedProcess(command))

    def kill_process(self, name):
        self.processes[name].process.kill()
        self.processes[name].process.wait()

    def start_missing_processes(self):
        for name in ("hub", *self.sites):
            if name not in self.processes or self.processes[name].process.poll() is not None:
                self.start_process(name)
        wait_until(lambda: all(self.read_status()["sites"][name]["online"] for name in self.sites))

    def read_status(self):
        return json.loads(run_command("hub", "status", self.hub, "--json"))

    def get_run_directory(self, name):
        return self.hub / "runs" / name

    def submit_run(self, name, *arguments, status=0):
        command = ("hub", "run", self.hub, "--out", self.get_run_directory(name), "recipe=demo")
        return run_command(*command, *arguments, status=status)

    def wait_until_idle(self):
        wait_until(lambda: self.read_status()["run"] is None)

    def read_summary(self, name):
        return json.loads((self.get_run_directory(name) / "summary.json").read_text())

    def read_audit(self, name):
        return list(read_audit_entries(self.root / name))

    def is_training(self, name, round_number=1):
        expected = {"event": "asked", "type": "train", "round": str(round_number)}
        return any(expected.items() <= entry.items() for entry in self.read_audit(name)[-1:])
