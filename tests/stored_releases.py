"""Snapshots of what a release stored, without weights, scans or keys, and their restoration.

To record a snapshot, put that release's `fedmaf` first on PATH and run
`python tests/stored_releases.py tests/compatibility/VERSION`.
"""

import json
import math
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from safetensors import safe_open
from safetensors.numpy import save_file

SNAPSHOT_DIRECTORY = Path(__file__).parent / "compatibility"
SITE_NAMES = ("north", "south")
PATIENTS_PER_SITE = 6
SLICE_COUNT = 14

_COMMON_OVERRIDES = ("image_size=64", "pretrained=false", "bootstrap_draws=100")
_SIMULATION_OVERRIDES = (*_COMMON_OVERRIDES, "sites=2", "threads=1", "device=cpu")
# Without the image branch the network is small, and its layout fits in a snapshot.
RUN_OVERRIDES = (*_SIMULATION_OVERRIDES, "without=[image]", "strategy=scaffold")
PRIVATE_OVERRIDES = ("privacy.epsilon=4", "privacy.steps=2", "architecture=full", "without=[image]")
PRIVATE_RUN_OVERRIDES = (*_SIMULATION_OVERRIDES, *PRIVATE_OVERRIDES, "rounds=1")
STUDY_OVERRIDES = (*_SIMULATION_OVERRIDES, "without=[image]", "rounds=1", "seeds=0")
HUB_RUN_OVERRIDES = (*_COMMON_OVERRIDES, "without=[image]", "strategy=scaffold")
PRIVATE_HUB_RUN_OVERRIDES = (*_COMMON_OVERRIDES, *PRIVATE_OVERRIDES, "rounds=1", "--site", "south")

_ROOT_PLACEHOLDER = "@ROOT@"
_HEADER_SUFFIX = ".header.json"
_CREDENTIAL_PATTERNS = ("*.key", "*.pem", "*.crt", "*.pub", "invitation.toml")
_OMITTED_PATTERNS = (
    *_CREDENTIAL_PATTERNS,
    *("*.lock", "*.log", "*.reply", "events-*", "table[0-9]*", "cache/**", "*/cache/**"),
    "scans/**",
)


def write_scans(root):
    """Write each site's NIfTI scans, in integer arithmetic so that digests are portable."""
    x, y, z = np.ogrid[-32:32, -32:32, :SLICE_COUNT]
    all_rows = []
    for site_index, site_name in enumerate(SITE_NAMES):
        directory, rows = root / "scans" / site_name, []
        directory.mkdir(parents=True)
        for index in range(site_index * PATIENTS_PER_SITE, (site_index + 1) * PATIENTS_PER_SITE):
            radius_squared = 3 * x**2 + 2 * y**2 + 14 * (z - 4) ** 2 + 12 * index
            texture = (x * x * (index + 3) + y * y * y * 7 + x * y * (z + index + 1)) % 11
            limits = [radius_squared < limit for limit in (1300, 1650, 1850)]
            voxels = np.select(limits, [25 + texture, 1100, 40], -1000).astype(np.int16)
            mask = ((x - index + 6) ** 2 + (y - 4) ** 2 + 9 * (z - 5) ** 2 < 40) * (index % 2)
            voxels[mask > 0] = 70
            for suffix, array in (("", voxels), ("_mask", mask.astype(np.int16))):
                image = nibabel.Nifti1Image(array, np.diag([3.5, 3.5, 10, 1]))
                nibabel.save(image, directory / f"scan{index}{suffix}.nii")
            subtype = "intraparenchymal" if index % 2 else "none"
            rows.append(f"scan{index},patient{index},{subtype},{30 + index},{'FM'[index % 3 > 0]}")
        all_rows += rows
        for sheet_directory, sheet_rows in ((directory, rows), (root / "scans", all_rows)):
            sheet = "\n".join(["scan,patient,subtype,age,sex", *sheet_rows])
            (sheet_directory / "labels.csv").write_text(sheet)


def generate_array(name, dtype, shape):
    """Return stand-in weights for tensor `name`, scaled so that scores depend on the image."""
    generator = np.random.RandomState(zlib.crc32(name.encode()))  # Its stream never changes.
    if name.endswith(("running_var", "weight")) and len(shape) == 1:
        values = np.ones(shape)
    elif len(shape) > 1:
        gain = 1.68 if "backbone" in name else 1
        values = gain * generator.standard_normal(shape) / math.sqrt(math.prod(shape[1:]))
    else:
        values = 0.02 * generator.standard_normal(shape)
    return np.asarray(values, dtype={"F32": np.float32, "F64": np.float64}[dtype])


def restore_snapshot(snapshot_directory, root):
    """Recreate under `root` the scans and the files in `snapshot_directory`, except credentials."""
    write_scans(root)
    for source in sorted(path for path in snapshot_directory.rglob("*") if path.is_file()):
        target = root / source.relative_to(snapshot_directory)
        target.parent.mkdir(parents=True, exist_ok=True)
        text = source.read_text(encoding="utf-8").replace(_ROOT_PLACEHOLDER, str(root))
        if source.name.endswith(_HEADER_SUFFIX):
            header = json.loads(text)
            arrays = {name: generate_array(name, *kind) for name, kind in header["tensors"].items()}
            save_file(arrays, str(target).removesuffix(_HEADER_SUFFIX), header["metadata"])
        else:
            target.write_text(text, encoding="utf-8")
    for name in ("hub", *SITE_NAMES):
        (root / name).chmod(0o700)


def create_deployment(root, scan_directory, run_command):
    """Create a hub and its admitted sites under `root` with `run_command`, and return its port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    run_command("hub", "init", root / "hub", "--host", "127.0.0.1", "--port", port)
    for name in SITE_NAMES:
        run_command(
            *("site", "init", root / name, "--data", scan_directory / name),
            *("--invitation", root / "hub/invitation.toml", "--fewest-patients", 3),
            *("--privacy", "none", "--validation", "share", "threads=1", "device=cpu"),
        )
        run_command("hub", "admit", root / "hub", root / name / "site.pub")
    return port


def restore_credentials(root, run_command):
    """Give the hub and sites under `root` new keys and a free port, which no snapshot holds."""
    source_root = root / "credentials"
    port = create_deployment(source_root, root / "scans", run_command)
    for pattern in _CREDENTIAL_PATTERNS:
        for source in source_root.rglob(pattern):
            target = root / source.relative_to(source_root)
            target.parent.mkdir(exist_ok=True)
            shutil.copy(source, target)
    settings_file = root / "hub/hub.toml"
    settings_file.write_text(re.sub(r"port = \d+", f"port = {port}", settings_file.read_text()))


def _run_release(*arguments):
    subprocess.run(["fedmaf", *map(str, arguments)], check=True)


def _write_artifacts(root):
    write_scans(root)
    data = ("--data", root / "scans", f"cache_dir={root / 'cache'}")
    for name, overrides in (
        ("run", (*RUN_OVERRIDES, "rounds=1")),
        ("private_run", PRIVATE_RUN_OVERRIDES),
        ("full_run", (*_SIMULATION_OVERRIDES, "rounds=1")),
    ):
        _run_release("simulate", "--out", root / name, *data, *overrides)
    shutil.move(root / "full_run/model", root / "model")
    shutil.rmtree(root / "full_run")
    _run_release("study", "run", "one", "--out", root / "study", *data, *STUDY_OVERRIDES)

    create_deployment(root, root / "scans", _run_release)
    commands = [("hub", "start", root / "hub"), *(("site", "start", root / n) for n in SITE_NAMES)]
    processes = [subprocess.Popen(["fedmaf", *command]) for command in commands]
    try:
        while subprocess.run(["fedmaf", "site", "check", root / "north"]).returncode:
            pass
        hub_run = ("hub", "run", root / "hub", "--out")
        _run_release(*hub_run, root / "hub/runs/plain", *HUB_RUN_OVERRIDES, "rounds=1")
        policy_file = root / "south/policy.toml"
        private_policy = 'privacy = "patient"\nepsilon = 6.0'
        policy_file.write_text(policy_file.read_text().replace('privacy = "none"', private_policy))
        _run_release(*hub_run, root / "hub/runs/private", *PRIVATE_HUB_RUN_OVERRIDES)
    finally:
        for process in processes:
            process.terminate()
            process.wait()


def _write_snapshot(root, snapshot_directory):
    for source in sorted(path for path in root.rglob("*") if path.is_file()):
        relative_path = source.relative_to(root)
        if any(relative_path.match(p) or relative_path.full_match(p) for p in _OMITTED_PATTERNS):
            continue
        target = snapshot_directory / relative_path
        if source.suffix == ".safetensors":
            target = target.with_name(target.name + _HEADER_SUFFIX)
            with safe_open(source, framework="np") as stored:
                slices = {name: stored.get_slice(name) for name in stored.keys()}  # noqa: SIM118
                tensors = {name: (s.get_dtype(), s.get_shape()) for name, s in slices.items()}
                text = json.dumps({"metadata": stored.metadata(), "tensors": tensors}) + "\n"
        else:
            text = source.read_text(encoding="utf-8").replace(str(root), _ROOT_PLACEHOLDER)
        if source.suffix == ".html":
            text = re.sub(r"(?s)<style>.*?</style>|<svg.*?</svg>|data:image/[^\"]*", "", text)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text, encoding="utf-8")


def _write_expected_results(snapshot_directory, root):
    """Record what the release itself computes from the restored snapshot."""
    restore_snapshot(snapshot_directory, root)
    _run_release("predict", root / "model", root / "scans/north", "--out", root / "findings")
    scores = {
        path.parent.name: pd.read_csv(path)["score"].tolist()
        for path in sorted(root.glob("findings/*/slices.csv"))
    }
    data = ("--data", root / "scans", f"cache_dir={root / 'cache'}")
    _run_release("simulate", "--out", root / "run", *data, *RUN_OVERRIDES, "rounds=2")
    losses = pd.read_csv(root / "run/rounds.csv")["train_loss"].tolist()
    expected = {"slice_scores": scores, "resumed_train_losses": losses}
    (snapshot_directory / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        _write_artifacts(Path(first))
        _write_snapshot(Path(first), Path(sys.argv[1]))
        _write_expected_results(Path(sys.argv[1]), Path(second))
