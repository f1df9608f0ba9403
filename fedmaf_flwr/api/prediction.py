"""Using a saved model from a script or a notebook. Neither Flower nor Ray is started."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from fedmaf_flwr.api.invocation import Overrides, collect_overrides, preserve_global_state

with preserve_global_state():
    from numpy.typing import NDArray
    from rich.console import Console

    from fedmaf_flwr.prediction.calibrate import CalibratedModel, calibrate_model
    from fedmaf_flwr.prediction.evaluate import Evaluation, evaluate_model
    from fedmaf_flwr.prediction.export import build_onnx_inputs, export_model
    from fedmaf_flwr.prediction.findings import FINDINGS_FILE, Finding, Prediction
    from fedmaf_flwr.prediction.predict import predict_scans
    from fedmaf_flwr.prediction.scorer import Scorer
    from fedmaf_flwr.report.calibration import build_calibration_table
    from fedmaf_flwr.report.console import build_console_table, print_headline_metrics
    from fedmaf_flwr.report.statements import RESEARCH_ONLY, describe_data, group_exclusions
    from fedmaf_flwr.storage.paths import resolve_user_path
    from fedmaf_flwr.terminal import create_console
    from fedmaf_flwr.training.device import resolve_device

__all__ = [
    "CalibratedModel",
    "Evaluation",
    "Finding",
    "Prediction",
    "calibrate",
    "evaluate",
    "export",
    "predict",
    "preprocess",
]


def predict(
    model: str | Path,
    scans: str | Path | Iterable[str | Path],
    *,
    out: str | Path,
    metadata: str | Path | None = None,
    device: str = "auto",
    precision: str = "auto",
    force: bool = False,
    quiet: bool = False,
) -> Prediction:
    """Score `scans` with `model` and write the findings to `out`, as `fedmaf predict` does.

    `metadata` is a sheet of ages and sexes. `device` and `precision` take the values of those
    settings. `force` replaces earlier results, and `quiet` prints nothing. A scan that cannot be
    used is in the result's `refused`, and raises no exception.
    """
    console, paths = create_console(), [scans] if isinstance(scans, str | Path) else scans
    console.quiet = quiet
    prediction = predict_scans(
        Scorer.from_directory(resolve_user_path(model), resolve_device(device), precision),
        # A symbolic link keeps its own name, which is the one that the user knows.
        [resolve_user_path(path, follow_symlinks=False) for path in paths],
        resolve_user_path(out),
        metadata=_resolve_optional_path(metadata),
        force=force,
        on_finding=partial(_print_finding, console),
    )
    console.print(f"\n{RESEARCH_ONLY}\nFindings: {prediction.folder / FINDINGS_FILE}")
    return prediction


def evaluate(
    model: str | Path,
    data: str | Path,
    *,
    out: str | Path,
    site: str | Path | None = None,
    overrides: Overrides = (),
    force: bool = False,
    quiet: bool = False,
    **settings: object,
) -> Evaluation:
    """Score `model` on the labelled scans in `data` and write to `out`, as `fedmaf evaluate` does.

    `site` is the directory of a site that trained the model. `overrides` and `settings` give the
    keys, such as `labels=`. `force` replaces earlier results, and `quiet` prints nothing.
    """
    result = evaluate_model(
        resolve_user_path(model),
        resolve_user_path(data),
        resolve_user_path(out),
        collect_overrides(overrides, settings, quiet=quiet),
        force=force,
        site_directory=_resolve_optional_path(site),
    )
    if not quiet:
        print_evaluation(result)
    return result


def calibrate(
    model: str | Path,
    data: str | Path,
    *,
    out: str | Path,
    site: str | Path | None = None,
    overrides: Overrides = (),
    force: bool = False,
    quiet: bool = False,
    **settings: object,
) -> CalibratedModel:
    """Write a copy of `model` that is fitted to `data` to `out`, as `fedmaf calibrate` does.

    `site`, `overrides`, `settings`, `force` and `quiet` are as for `evaluate`.
    """
    result = calibrate_model(
        resolve_user_path(model),
        resolve_user_path(data),
        resolve_user_path(out),
        collect_overrides(overrides, settings, quiet=quiet),
        force=force,
        site_directory=_resolve_optional_path(site),
    )
    if not quiet:
        console = create_console()
        heading = (
            f"Calibrated on {result.summary['patients']:,} patients. After is cross-validated."
        )
        console.print("\n".join([*result.notes, heading]))
        console.print(build_console_table(build_calibration_table(result.summary)))
        console.print(f"{RESEARCH_ONLY}\nModel: {result.model}\nReport: {result.report}")
    return result


def export(model: str | Path, *, out: str | Path, force: bool = False, quiet: bool = False) -> Path:
    """Write `model` to the ONNX file `out` and return its path, as `fedmaf export` does.

    `force` replaces an earlier export, and `quiet` prints nothing.
    """
    output_path = resolve_user_path(out)
    export_model(resolve_user_path(model), output_path, force=force)
    if not quiet:
        create_console().print(f"{RESEARCH_ONLY}\nONNX model: {output_path}")
    return output_path


def preprocess(model: str | Path, scan: str | Path) -> dict[str, NDArray[Any]]:
    """Return the inputs, by name, that the ONNX export of `model` takes for `scan`."""
    return build_onnx_inputs(resolve_user_path(model), resolve_user_path(scan))


def print_evaluation(evaluation: Evaluation) -> None:
    """Print the data, the notes, the headline metrics and the paths of `evaluation`."""
    summary, console = evaluation.summary, create_console()
    notes = (*summary["notes"], *summary["seen_patient_notes"])
    exclusions = (f"Left out: {line}" for line in group_exclusions(summary["data"]["excluded"]))
    console.print("\n".join([describe_data(summary["data"]), *exclusions, *notes, ""]))
    print_headline_metrics({"test": summary["test"]})
    console.print(
        f"{RESEARCH_ONLY}\nReport: {evaluation.report}\n"
        f"Safe to share: {evaluation.shareable_directory}"
    )


def _print_finding(console: Console, finding: Finding) -> None:
    needs_attention = finding.bleed is None or finding.out_of_distribution
    console.print(f"{finding.scan}: {finding.verdict}", style="yellow" if needs_attention else "")
    for line in filter(None, (finding.series and f"Read: {finding.series}.", *finding.notes)):
        console.print(f"  {line}", style="dim")


def _resolve_optional_path(path: str | Path | None) -> Path | None:
    return None if path is None else resolve_user_path(path)
