import hashlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from training.tiny import build_recipe, build_slice_set, copy_initial_network

from fedmaf_flwr.model.flat_weights import get_weights, set_weights
from fedmaf_flwr.training.device import resolve_precision
from fedmaf_flwr.training.forward import run_inference
from fedmaf_flwr.training.gradient_rules import GradientRule
from fedmaf_flwr.training.trainer import build_optimizer, train_network

PRECISIONS = sorted({"float32", resolve_precision(torch.device("cpu"))})
NO_AUGMENTATION = ("augment.flip=false", "augment.degrees=0", "train.metadata_dropout=0")


def compute_training_digest(network, directory, precision, *, thread_count=1, seed=0):
    """Train `network` on a batch of 5 slices and a batch of 1, and hash the result."""
    torch.set_num_threads(thread_count)
    slices, recipe = build_slice_set(directory), build_recipe("train.batch_size=5")
    result = train_network(network, slices, recipe, GradientRule(), seed, precision=precision)
    return hashlib.sha256(get_weights(network).tobytes() + repr(result).encode()).hexdigest()


@pytest.fixture(autouse=True)
def restore_thread_count():
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.slow
def test_train_network_after_other_work_matches_new_process(tmp_path):
    this_file = Path(__file__)
    process = subprocess.run(
        [sys.executable, this_file, tmp_path],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, this_file.parents[1:3]))},
        capture_output=True,
        text=True,
        check=True,
        timeout=300,
    )
    network = copy_initial_network()
    initial_weights = get_weights(network)
    for precision, expected in zip(PRECISIONS, process.stdout.split(), strict=True):
        # Another site's work comes first, with the same shapes and another thread count.
        other = compute_training_digest(network, tmp_path, precision, thread_count=2, seed=1)
        run_inference(network, build_slice_set(tmp_path), range(3), precision)
        set_weights(network, initial_weights)
        assert compute_training_digest(network, tmp_path, precision) == expected != other


@pytest.mark.slow
def test_train_network_result_depends_on_seed_and_precision(tmp_path):
    cases = [("float32", 1), *((precision, 0) for precision in PRECISIONS)]
    digests = {
        compute_training_digest(copy_initial_network(), tmp_path, precision, seed=seed)
        for precision, seed in cases
    }
    assert len(digests) == len(cases)


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
def test_train_network_shuffles_each_epoch_and_reduces_loss(tmp_path, monkeypatch, precision):
    torch.set_num_threads(1)
    network, slices, batch_rows = copy_initial_network(), build_slice_set(tmp_path), []
    build_batch = slices.build_batch

    def record_batch(rows):
        batch_rows.append(rows)
        return build_batch(rows)

    monkeypatch.setattr(slices, "build_batch", record_batch)
    recipe = build_recipe("train.epochs=2", "train.learning_rate=1e-4", *NO_AUGMENTATION)
    first, second = (
        train_network(network, slices, recipe, GradientRule(), seed, precision=precision)
        for seed in (0, 1)
    )

    assert [sorted(rows) for rows in batch_rows] == [list(range(6))] * 4
    assert batch_rows[0] != batch_rows[1]
    assert first.slices_seen == 12
    assert second.loss < first.loss
    assert len(first.attention) == 4
    assert sum(first.attention) == pytest.approx(1, abs=1e-6)
    dtypes = {tensor.dtype for tensor in network.state_dict().values()}
    assert dtypes == {torch.float32, torch.int64}
    assert np.isfinite(get_weights(network)).all()


def test_build_optimizer_multiplies_decoder_learning_rates():
    overrides = ("train.learning_rate=1", "train.decoder_boost=2", "train.outline_boost=20")
    network = copy_initial_network()
    learning_rates = {
        id(parameter): group["lr"]
        for group in build_optimizer(network, build_recipe(*overrides).train).param_groups
        for parameter in group["params"]
    }
    decoder = network.decoder
    expected_rates = {network.encoder: 1, network.heads: 1, decoder.stages: 2, decoder.out: 20}
    for module, expected in expected_rates.items():
        assert {learning_rates[id(parameter)] for parameter in module.parameters()} == {expected}


def test_apply_schedule_warms_up_then_follows_torch_cosine_then_holds():
    overrides = ("train.learning_rate=1", "train.warmup_rounds=2", "train.decay_rounds=10")
    settings, optimizer = build_recipe(*overrides).train, torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler, cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10), []
    for _ in range(10):
        cosine += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    actual = [settings.apply_schedule(number).learning_rate for number in range(1, 13)]
    assert actual == pytest.approx([1 / 3, 2 / 3, *cosine[2:], cosine[-1], cosine[-1]])


if __name__ == "__main__":
    for precision_name in PRECISIONS:
        print(compute_training_digest(copy_initial_network(), Path(sys.argv[1]), precision_name))
