"""Time `check` and `predict`, and show whether memory grows with the number of scans.

    python -m benchmarks.scans MODEL [--ct-ich DIR] [--scans 300] [--cohorts 82 820]

The volumes are phantoms of 30 slices of 512 × 512. Larger cohorts link to the same files.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from benchmarks.waits import FEDMAF_COMMAND
from fedmaf_flwr.prediction.predict import predict_scans
from fedmaf_flwr.prediction.scorer import Scorer
from fedmaf_flwr.training.device import retain_freed_memory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from hospital_files import generate_phantom_scans, write_dicom, write_nifti


def create_links(directory: Path, target: Path, count: int) -> list[Path]:
    """Create `directory` with `count` symbolic links to `target`, and return them."""
    directory.mkdir()
    links = [directory / f"{number}{''.join(target.suffixes)}" for number in range(1, count + 1)]
    for link in links:
        link.symlink_to(target)
    return links


def time_predict(scorer: Scorer, kind: str, scan: Path, count: int, scratch: Path) -> None:
    """Print the time and memory of `scorer` on `count` links to `scan`, of the format `kind`.

    The links and the results go in `scratch`.
    """
    paths, megabytes = create_links(scratch / f"{kind} input", scan, count), []
    start_time = time.monotonic()
    result = predict_scans(
        scorer,
        paths,
        scratch / f"{kind} output",
        metadata=None,
        force=False,
        on_finding=lambda _: megabytes.append(psutil.Process().memory_info().rss / 1e6),
    )
    # All headers are read before the first scan, so the total time is averaged.
    seconds_per_scan = (time.monotonic() - start_time) / count
    assert not result.refused and result.findings[0].bleed
    early_megabytes = statistics.median(megabytes[: max(5, count // 10)])
    print(
        f"predict, {kind}: {seconds_per_scan:.2f} s a scan over {count}; "
        f"{early_megabytes:.0f} MB early, {megabytes[-1]:.0f} MB last",
        flush=True,
    )


def time_check(kind: str, data: Path) -> None:
    """Print the duration of `fedmaf check` on `data`, whose format is `kind`."""
    start_time = time.monotonic()
    audit = json.loads(subprocess.check_output([*FEDMAF_COMMAND, "check", data, "--json"]))
    seconds = time.monotonic() - start_time
    print(f"check, {kind}: {audit['scans']} scans in {seconds:.1f} s", flush=True)


def replicate_ct_ich(source: Path, directory: Path, count: int) -> Path:
    """Create a CT-ICH layout in `directory` with `count` links to the patients in `source`."""
    patients = sorted((source / "Patients_CT").iterdir())
    (directory / "Patients_CT").mkdir(parents=True)
    for index in range(count):
        (directory / "Patients_CT" / str(index)).symlink_to(patients[index % len(patients)])
    return directory


def replicate_dicom(source: Path, directory: Path, count: int) -> Path:
    """Link the series in `source`, which has no PatientID, as `count` patients in `directory`."""
    for index in range(count):
        (directory / str(index)).mkdir(parents=True)
        for path in source.iterdir():
            (directory / str(index) / path.name).symlink_to(path)
    return directory


def main() -> None:
    """Run the benchmark, and print its results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--ct-ich", type=lambda text: Path(text).resolve())
    parser.add_argument("--scans", type=int, default=300)
    parser.add_argument("--cohorts", type=int, nargs="*", default=[82, 820])
    options = parser.parse_args()
    retain_freed_memory()
    scorer = Scorer.from_directory(options.model, torch.device("cpu"))
    # Every scan is predicted positive, which is the slower case: it has a mask to write.
    thresholds = scorer.model.thresholds.model_copy(update={"patient": 0.0, "stage1": 0.0})
    description = scorer.model.description.model_copy(update={"thresholds": thresholds})
    scorer = replace(scorer, model=replace(scorer.model, description=description))
    with tempfile.TemporaryDirectory() as name:
        scratch, ((_, head),) = Path(name), generate_phantom_scans(1, slices=30, size=512)
        write_dicom(dicom := scratch / "dicom", head, patient="")
        nifti = write_nifti(scratch / "head.nii.gz", head)
        if options.scans:
            small_count = min(10, options.scans)
            time_predict(scorer, "DICOM", dicom, options.scans, scratch)
            time_predict(scorer, "NIfTI", nifti, small_count, scratch)
            if options.ct_ich:
                time_predict(
                    scorer, "JPEG", options.ct_ich / "Patients_CT/049", small_count, scratch
                )
        for count in options.cohorts:
            time_check("DICOM", replicate_dicom(dicom, scratch / f"dicom{count}", count))
            create_links(scratch / f"nifti{count}", nifti, count)
            time_check("NIfTI", scratch / f"nifti{count}")
            if options.ct_ich:
                time_check(
                    "JPEG", replicate_ct_ich(options.ct_ich, scratch / f"jpeg{count}", count)
                )


if __name__ == "__main__":
    main()
