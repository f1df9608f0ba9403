"""Check the training step against the plain one, then time it with each optimisation added.

    python -m benchmarks.step [--device cuda] [--threads N] [--json]

It needs no data, download, Flower or Ray, and exits with status 1 if a check fails. It replays one
batch with two positive slices, so it excludes the data pipeline.
"""

import argparse
import json
import platform
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.plain import compute_plain_loss, create_plain_network
from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.config.schema import Precision, Recipe
from fedmaf_flwr.data.cache import ScanCache
from fedmaf_flwr.data.slices import Batch, SliceSet
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.model.initialization import initialize_network
from fedmaf_flwr.model.losses import compute_total_loss
from fedmaf_flwr.phantom.cohort import generate_phantom_cohort
from fedmaf_flwr.training.device import resolve_device, resolve_precision, retain_freed_memory
from fedmaf_flwr.training.forward import run_forward_pass
from fedmaf_flwr.training.trainer import build_optimizer

POSITIVE_COUNT, NEGATIVE_COUNT = 2, 14  # 13% of CT-ICH's slices are positive.
_FLOAT32_TOLERANCE = 0.002


def _convolve_stock_depthwise(maps: Tensor, weight: Tensor, stride: int) -> Tensor:
    return functional.conv2d(maps, weight, None, stride, weight.shape[-1] // 2, 1, len(weight))


# The product has no switches, so an optimisation is disabled by patching in the stock code.
STOCK_PATCHES: dict[str, tuple[str, object]] = {
    "backbone": ("encoder.run_backbone", lambda backbone, images: backbone(images)),
    "fold": ("cpu_backbone._should_fold_batch_norm", lambda *_: False),
    "depthwise": ("cpu_backbone.convolve_depthwise", _convolve_stock_depthwise),
    "dropout": ("cpu_kernels.Dropout.forward", nn.Dropout.forward),
    "silu": ("cpu_backbone.apply_silu", functional.silu),
    "attention": ("encoder.sdpa_kernel", lambda _: nullcontext()),
    "group norm": ("cpu_kernels.GroupNorm.forward", nn.GroupNorm.forward),
}


@dataclass(frozen=True)
class Setup:
    device: str
    threads: int
    image_size: int


@dataclass(frozen=True)
class Variant:
    name: str
    task: str = "training"  # Or "scoring", or "segmentation", which also runs the decoder.
    implementation: str = "plain"  # Or "channels-last", or "fedmaf".
    precision: Precision = "float32"
    disabled: tuple[str, ...] = ()  # Keys of STOCK_PATCHES.
    retains_memory: bool = True


def list_variants(device: torch.device) -> list[Variant]:
    """Return the variants for `device`. Each adds one optimisation to the previous one."""
    has_bfloat16, is_cpu = resolve_precision(device) == "bfloat16", device.type == "cpu"
    variants: list[Variant] = []

    def add_variant(name: str, patch_key: str = "", **changes: Any) -> None:
        if is_cpu or not (patch_key or "retains_memory" in changes):
            disabled = tuple(key for key in variants[-1].disabled if key != patch_key)
            variants.append(replace(variants[-1], name=f"+ {name}", disabled=disabled, **changes))

    variants.append(Variant("plain", disabled=tuple(STOCK_PATCHES), retains_memory=not is_cpu))
    add_variant("glibc retains freed memory", retains_memory=True)
    add_variant("channels-last", implementation="channels-last")
    add_variant("decoder on positive slices, fused AdamW", implementation="fedmaf")
    add_variant("squeeze-and-excitation from sums", "backbone")
    add_variant("BatchNorm folded into widening convolutions", "fold")
    add_variant("depthwise gradients on fast kernels", "depthwise")
    add_variant("dropout from 16-bit draws", "dropout")
    if has_bfloat16:
        add_variant("bfloat16", precision="bfloat16")
        add_variant("oneDNN's SiLU", "silu")
        add_variant("attention as matrix products", "attention")
        add_variant("GroupNorm in float32", "group norm")
    variants[-1] = replace(variants[-1], disabled=())
    for task in ("scoring", "segmentation"):
        variants.append(Variant("plain", task, retains_memory=not is_cpu))
        add_variant("glibc retains freed memory", retains_memory=True)
        add_variant("FedMAF's network", implementation="fedmaf")
        if has_bfloat16:
            add_variant("bfloat16", precision="bfloat16")
    return variants


@cache
def build_phantom_batch(setup: Setup) -> tuple[Batch, Recipe]:
    """Return one batch of the phantom, and the paper's recipe, at the image size of `setup`."""
    config = load_config(["recipe=paper", f"image_size={setup.image_size}", "phantom.patients=8"])
    cohort = generate_phantom_cohort(config.phantom)
    with tempfile.TemporaryDirectory() as directory:
        store = ScanCache(Path(directory), config.network)
        store.add_scans(cohort, cohort.scans)
        slices = SliceSet(cohort.scans, store, config.network, torch.device(setup.device))
        positives, negatives = (torch.where(slices.labels == label)[0].tolist() for label in (1, 0))
        batch = slices.build_batch(positives[:POSITIVE_COUNT] + negatives[::3][:NEGATIVE_COUNT])
    batch.has_metadata[::5] = False
    return batch, config.site_recipe


def _build_network(implementation: str, recipe: Recipe, device: str) -> nn.Module:
    """Every implementation gets the same weights."""
    network: nn.Module = initialize_network(recipe.network, pretrained=False, seed=0)
    if implementation != "fedmaf":
        weights, network = network.state_dict(), create_plain_network(recipe.network)
        network.load_state_dict(weights)
    if implementation == "channels-last":
        network.to(memory_format=torch.channels_last)
    return network.to(device)


def measure_errors(setup: Setup, precision: Precision) -> dict[str, tuple[float, float]]:
    """Return the relative error and its tolerance for each output of a step under `setup`.

    The reference is the plain network in float32. In a lower `precision`, the tolerance is twice
    the error of the plain network under stock autocast.
    """
    batch, recipe = build_phantom_batch(setup)
    # Over uniform air, the rounding errors of BatchNorm's sums are correlated. Noise prevents that.
    noise = torch.rand(batch.images.shape, generator=torch.Generator().manual_seed(0))
    batch = replace(batch, images=batch.images.lerp(noise.to(setup.device), 0.2))
    recipe = recipe.model_copy(update={"network": recipe.network.model_copy(update={"dropout": 0})})

    def compute_outputs(implementation: str, precision: Precision) -> dict[str, Tensor]:
        network = _build_network(implementation, recipe, setup.device)
        output = run_forward_pass(network, batch, batch.mask_rows, precision)
        compute_total_loss(output, batch, recipe).backward()
        with torch.inference_mode():
            inference = run_forward_pass(network.eval(), batch, batch.mask_rows, precision)
        groups: dict[str, list[Any]] = {
            "logits": [output.detection_logits, output.subtype_logits],
            "masks": [output.mask_logits],
            "gradients": [parameter.grad for parameter in network.parameters()],
            "statistics": [buffer for buffer in network.buffers() if buffer.is_floating_point()],
            "inference logits": [inference.detection_logits, inference.subtype_logits],
            "inference masks": [inference.mask_logits],
        }
        return {
            name: torch.cat([tensor.detach().flatten() for tensor in tensors]).double()
            for name, tensors in groups.items()
        }

    # A GPU's float32 convolutions are TF32 by default.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected, actual = compute_outputs("plain", "float32"), compute_outputs("fedmaf", precision)
        autocast = expected if precision == "float32" else compute_outputs("plain", precision)

    def compute_error(outputs: dict[str, Tensor], name: str) -> float:
        return float((outputs[name] - expected[name]).norm() / expected[name].norm())

    return {
        name: (compute_error(actual, name), _FLOAT32_TOLERANCE + 2 * compute_error(autocast, name))
        for name in expected
    }


@cache
def _build_step(
    setup: Setup, task: str, implementation: str, precision: Precision
) -> Callable[[], None]:
    batch, recipe = build_phantom_batch(setup)
    network = _build_network(implementation, recipe, setup.device).train(task == "training")
    optimizer = (
        build_optimizer(network, recipe.train)
        if implementation == "fedmaf"
        else torch.optim.AdamW(network.parameters(), lr=recipe.train.learning_rate)
    )
    all_rows = torch.arange(len(batch.images), device=setup.device)

    def train_batch() -> None:
        if implementation == "fedmaf":
            output = run_forward_pass(network, batch, batch.mask_rows, precision)
            compute_total_loss(output, batch, recipe).backward()
        else:
            compute_plain_loss(network, batch, recipe).backward()
        optimizer.step()
        optimizer.zero_grad()

    def score_batch() -> None:
        with torch.inference_mode():
            run_forward_pass(
                network, batch, all_rows if task == "segmentation" else None, precision
            )

    return train_batch if task == "training" else score_batch


@contextmanager
def _disable_optimisations(patch_keys: tuple[str, ...]) -> Iterator[None]:
    with ExitStack() as stack:
        for target, stock_code in map(STOCK_PATCHES.__getitem__, patch_keys):
            stack.enter_context(patch(f"fedmaf_flwr.model.{target}", stock_code))
        yield


def time_variant(setup: Setup, variant: Variant) -> float:
    """Return the milliseconds a slice of `variant` under `setup`."""
    torch.set_num_threads(setup.threads)
    run_step = _build_step(setup, variant.task, variant.implementation, variant.precision)
    step_count = 1 if setup.device == "cpu" else 20
    with _disable_optimisations(variant.disabled):
        start_time = time.perf_counter()
        for _ in range(step_count):
            run_step()
        if setup.device != "cpu":
            torch.accelerator.synchronize(torch.device(setup.device))
        seconds = time.perf_counter() - start_time
    return 1000 * seconds / (step_count * (POSITIVE_COUNT + NEGATIVE_COUNT))


def time_variants(setup: Setup, repeat_count: int) -> list[dict[str, Any]]:
    """Time every variant under `setup`, `repeat_count` times in rotation after a warm-up."""
    times: dict[Variant, list[float]] = {
        variant: [] for variant in list_variants(torch.device(setup.device))
    }
    # The allocator's settings cannot be undone, so the plain variants get a separate process.
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as default_allocator_process:
        for _ in range(1 + repeat_count):
            for variant, samples in times.items():
                if variant.retains_memory:
                    samples.append(time_variant(setup, variant))
                else:
                    future = default_allocator_process.submit(time_variant, setup, variant)
                    samples.append(future.result())
    rows, plain_medians = [], dict[str, float]()
    for variant, (_warm_up, *samples) in times.items():
        median = statistics.median(samples)
        rows.append(
            {
                "task": variant.task,
                "name": variant.name,
                "ms_per_slice": median,
                "min": min(samples),
                "max": max(samples),
                "speedup": plain_medians.setdefault(variant.task, median) / median,
            }
        )
    return rows


def _print_result(result: dict[str, Any]) -> None:
    print(", ".join(f"{key} {value}" for key, value in result["machine"].items()))
    for precision, errors in result["errors"].items():
        items = (f"{name} {error:.1e} ({limit:.1e})" for name, (error, limit) in errors.items())
        print(f"Relative error in {precision} (and tolerance): {', '.join(items)}")
    for row in result["variants"]:
        if row["name"] == "plain":
            print(f"\n{row['task'].capitalize():48}{'ms a slice':>10}{'range':>18}{'speedup':>9}")
        time_range = f"{row['min']:.2f}-{row['max']:.2f}"
        print(f"{row['name']:48}{row['ms_per_slice']:10.2f}{time_range:>18}{row['speedup']:8.2f}x")
    print("\nThe checks passed." if result["passed"] else "\nA check FAILED.")


def main() -> int:
    """Run the benchmark, and print its results."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--image-size", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3, help="timings of each variant")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if min(options.threads, options.repeats) < 1:
        parser.error("--threads and --repeats must be at least 1")
    retain_freed_memory()
    torch.set_num_threads(options.threads)
    try:
        device = resolve_device(options.device)
        setup = Setup(str(device), options.threads, options.image_size)
        build_phantom_batch(setup)
    except (InputError, RuntimeError) as error:
        parser.error(str(error))

    precisions: list[Precision] = ["float32", resolve_precision(device)]
    errors = {
        precision: measure_errors(setup, precision) for precision in dict.fromkeys(precisions)
    }
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    result = {
        "machine": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
            "threads": setup.threads,
            "image_size": setup.image_size,
            "torch": torch.__version__,
        },
        "errors": errors,
        "passed": all(
            error < limit for group in errors.values() for error, limit in group.values()
        ),
        "variants": time_variants(setup, options.repeats),
    }
    if options.json:
        print(json.dumps(result, indent=2))
    else:
        _print_result(result)
    return 0 if result["passed"] else 1


if __name__ == "__main__":
    raise SystemExit(main())
