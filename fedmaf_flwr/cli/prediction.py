"""The commands that use a saved model."""

import logging
import signal
import sys
import threading
from typing import Annotated

import typer

from fedmaf_flwr.cli.options import (
    TYPER_SETTINGS,
    LabelsOption,
    OverridesArgument,
    append_labels_override,
    resolve_optional_path,
    set_private_umask,
)
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.storage.paths import resolve_user_path

app = typer.Typer(**TYPER_SETTINGS)

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run directory, or its model directory.")
]
LabelledDataArgument = Annotated[
    str, typer.Argument(metavar="DATA", help="A directory of labelled scans.")
]
OutputOption = Annotated[str, typer.Option(metavar="DIR", help="A new directory for the results.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace earlier results in --out.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")]
PrecisionOption = Annotated[str, typer.Option(help="auto, float32 or bfloat16.")]
SiteOption = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="A site that trained the model, to leave out its patients."),
]


@app.command("predict")
def run_predict_command(
    model: ModelArgument,
    scans: Annotated[
        list[str], typer.Argument(metavar="SCAN...", help="Files or directories of scans.")
    ],
    out: OutputOption,
    metadata: Annotated[
        str | None, typer.Option(metavar="SHEET", help="Each scan's age and sex.")
    ] = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    force: ForceOption = False,
) -> None:
    """Detect, subtype and segment haemorrhage in new scans. Research use only."""
    from fedmaf_flwr.api import prediction
    from fedmaf_flwr.training.device import retain_freed_memory

    retain_freed_memory()
    result = prediction.predict(
        model, scans, out=out, metadata=metadata, device=device, precision=precision, force=force
    )
    if result.refused:
        raise InputError(
            f"{len(result.refused):,} of {len(result.findings):,} scans could not be scored. "
            "findings.csv has each reason."
        )


@app.command("evaluate")
def run_evaluate_command(
    model: ModelArgument,
    data: LabelledDataArgument,
    out: OutputOption,
    overrides: OverridesArgument = None,
    labels: LabelsOption = None,
    site: SiteOption = None,
    force: ForceOption = False,
) -> None:
    """Score a saved model on your own labelled scans."""
    from fedmaf_flwr.api import prediction
    from fedmaf_flwr.training.device import retain_freed_memory

    retain_freed_memory()
    overrides = append_labels_override(overrides, labels)
    prediction.evaluate(model, data, out=out, site=site, overrides=overrides, force=force)


@app.command("calibrate")
def run_calibrate_command(
    model: ModelArgument,
    data: LabelledDataArgument,
    out: OutputOption,
    overrides: OverridesArgument = None,
    labels: LabelsOption = None,
    site: SiteOption = None,
    force: ForceOption = False,
) -> None:
    """Copy a model, with probabilities and thresholds fitted to your own labelled scans."""
    from fedmaf_flwr.api import prediction
    from fedmaf_flwr.training.device import retain_freed_memory

    retain_freed_memory()
    overrides = append_labels_override(overrides, labels)
    prediction.calibrate(model, data, out=out, site=site, overrides=overrides, force=force)


@app.command("export")
def run_export_command(
    model: ModelArgument,
    out: Annotated[str, typer.Option(metavar="FILE.onnx", help="A new file.")],
    force: ForceOption = False,
) -> None:
    """Write a model as ONNX, with its preprocessing settings and thresholds."""
    from fedmaf_flwr.api import prediction

    prediction.export(model, out=out, force=force)


@app.command("serve")
def run_serve_command(
    model: ModelArgument,
    out: Annotated[str, typer.Option(metavar="DIR", help="For the spool and the results.")],
    port: Annotated[int, typer.Option(min=1, max=65_535, help="The port to listen on.")],
    allowed_ae_title: Annotated[
        list[str], typer.Option(metavar="AE", help="A sender's AE title. Repeat it for several.")
    ],
    destination: Annotated[
        str | None, typer.Option(metavar="AE@HOST:PORT", help="Where the SEG and the SR are sent.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    idle_seconds: Annotated[
        float, typer.Option(min=0, help="The wait after a study's last association.")
    ] = 2.0,
    incomplete_seconds: Annotated[
        float, typer.Option(min=1, help="The wait for the rest of an incomplete scan.")
    ] = 30.0,
    max_spool_gb: Annotated[
        float, typer.Option(min=0, max=10**6, help="Past this, instances are refused.")
    ] = 10.0,
    tls_certificate: Annotated[
        str | None, typer.Option(metavar="FILE", help="This node's certificate, in PEM.")
    ] = None,
    tls_key: Annotated[str | None, typer.Option(metavar="FILE", help="Its private key.")] = None,
    tls_ca: Annotated[
        str | None, typer.Option(metavar="FILE", help="The CA of the senders and the destination.")
    ] = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
) -> None:
    """Receive head CT over DICOM, and answer each study with a SEG and an SR. Research use only."""
    from fedmaf_flwr.prediction.dicom_node.settings import Destination, NodeSettings, TlsContexts

    settings = NodeSettings(
        host=host,
        port=port,
        allowed_ae_titles=tuple(allowed_ae_title),
        destination=None if destination is None else Destination.from_text(destination),
        tls=TlsContexts.from_files(*map(resolve_optional_path, (tls_certificate, tls_key, tls_ca))),
        idle_seconds=idle_seconds,
        incomplete_seconds=incomplete_seconds,
        max_spool_bytes=int(max_spool_gb * 1e9),
    )
    from fedmaf_flwr.prediction.dicom_node.service import serve_model
    from fedmaf_flwr.prediction.scorer import Scorer
    from fedmaf_flwr.training.device import resolve_device, retain_freed_memory

    retain_freed_memory()
    set_private_umask()
    scorer = Scorer.from_directory(resolve_user_path(model), resolve_device(device), precision)
    logging.basicConfig(stream=sys.stdout, format="%(asctime)s %(message)s")
    logging.getLogger("fedmaf.serve").setLevel(logging.INFO)
    logging.getLogger("pynetdicom").setLevel(logging.CRITICAL)  # It logs every retry in full.
    stop_event = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_event.set())
    serve_model(scorer, resolve_user_path(out), settings, stop_event)
