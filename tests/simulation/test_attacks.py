import numpy as np
import pytest

from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.config.schema import AttackSettings
from fedmaf_flwr.data.assignment import SiteScans
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.model.layout import Layout, TensorSpec
from fedmaf_flwr.scans.cohort import Scan, Slice
from fedmaf_flwr.server.checkpoint import read_checkpoint
from fedmaf_flwr.simulation.attacks import Attacker


def create_attacker(attack_type, site="0"):
    return Attacker(site, AttackSettings(type=attack_type, sites=(site,), scale=2), seed=0)


def create_layout(parameter_count):
    return Layout(
        entries=(
            TensorSpec(name="weight", shape=(parameter_count,), branch="image", kind="parameter"),
            TensorSpec(name="running_var", shape=(1,), branch="image", kind="statistic"),
        )
    )


def create_scan(*labels):
    slices = tuple(
        Slice(number=number, label=label, subtypes=("epidural",) * bool(label), has_mask=True)
        for number, label in enumerate(labels)
    )
    return Scan(id="a", patient="a", age=None, sex=None, slices=slices, digest="")


def test_poison_model_sign_flip_reverses_parameters_only():
    global_model, local_model = np.float32([1, 1, 1]), np.float32([1.5, 0, 3])
    poisoned = create_attacker("sign_flip").poison_model(
        global_model, local_model, create_layout(2), 1
    )
    assert poisoned.tolist() == [0, 3, 3]
    assert local_model.tolist() == [1.5, 0, 3]


def test_poison_model_noise_has_scaled_norm_and_depends_on_round_and_site():
    global_model, local_model = np.zeros(10_001, np.float32), np.full(10_001, 0.5, np.float32)

    def draw_noise(site, server_round):
        arguments = (global_model, local_model, create_layout(10_000), server_round)
        return create_attacker("noise", site).poison_model(*arguments) - local_model

    noise = draw_noise("0", 1)
    assert np.linalg.norm(noise) == pytest.approx(2 * 50, rel=0.03)
    assert noise[-1] == 0
    assert np.array_equal(noise, draw_noise("0", 1))
    for other_noise in (draw_noise("0", 2), draw_noise("1", 1)):
        assert abs(np.corrcoef(noise, other_noise)[0, 1]) < 0.05


def test_poison_scans_label_flip_inverts_training_labels_only():
    scans = SiteScans(
        train=(create_scan(True, False), create_scan(None, None)), validation=(create_scan(True),)
    )
    poisoned = create_attacker("label_flip").poison_scans(scans)
    labels = [[scan_slice.label for scan_slice in scan.slices] for scan in poisoned.train]
    assert labels == [[False, True], [False, False]]
    assert poisoned.train[0].subtypes == []
    assert poisoned.validation == scans.validation
    assert create_attacker("noise").poison_scans(scans) == scans


@pytest.mark.parametrize(
    ("override", "message"),
    [("attack.type=noise", "needs sites"), ("attack.sites=0", "no effect without an attack")],
)
def test_load_config_incomplete_attack_is_refused(override, message):
    with pytest.raises(InputError, match=message):
        load_config([override])


def test_simulate_unknown_attacking_site_is_refused(simulate):
    with pytest.raises(InputError, match=r"'attack\.sites' names site '7'"):
        simulate("attack.type=noise", "attack.sites=7")


@pytest.mark.slow
def test_simulate_attack_changes_only_its_sites_update_and_is_reported(simulate):
    def train_parameters(*overrides):
        result = simulate("strategy=fedavg", "score_test=false", *overrides, force=True)
        assert result.summary["refused_replies"] == 0
        assert ("malicious" in result.report.read_text(encoding="utf-8")) == bool(overrides)
        checkpoint = read_checkpoint(result.folder)
        return checkpoint.model[checkpoint.progress.layout.parameters]

    honest = train_parameters()
    # FedAvg is linear in each update, so scales 1 and 3 move the model in the ratio 2 to 4.
    shifts = [
        train_parameters("attack.type=sign_flip", "attack.sites=1", f"attack.scale={scale}")
        - honest
        for scale in (1, 3)
    ]
    assert np.abs(shifts[0]).max() > 1e-4
    np.testing.assert_allclose(shifts[1], 2 * shifts[0], atol=2e-6)
    assert not np.allclose(train_parameters("attack.type=label_flip", "attack.sites=1"), honest)
