from concurrent.futures import ThreadPoolExecutor

import pytest

from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.privacy.guarantee import plan_guarantee
from fedmaf_flwr.privacy.ledger import Account, Charge, Ledger


@pytest.fixture(scope="module")
def guarantee():
    settings = load_config(["privacy.epsilon=3", "privacy.sample_rate=1"]).privacy
    return plan_guarantee(settings, rounds=4, patient_slices=30)


@pytest.fixture
def ledger(tmp_path, guarantee):
    ledger = Ledger.from_run_directory(tmp_path, "../St. Mary's")
    ledger.write_account(Account(unit="patient", epsilon=guarantee.epsilon, delta=guarantee.delta))
    return ledger


def test_from_run_directory_name_with_slash_stays_in_directory(ledger, tmp_path):
    assert ledger.path.parent == tmp_path / "ledgers"


def test_charge_round_concurrent_calls_pay_for_planned_rounds_only(ledger, guarantee):
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(
            lambda number: ledger.charge_round(guarantee.mechanism, number), range(6)
        )
    assert sum(results) == 4
    assert ledger.read_account().steps == guarantee.planned_steps
    assert 2.999 < ledger.read_account().epsilon_spent <= 3


@pytest.mark.parametrize("change", [{"sigma": 0}, {"sigma": 0.5}, {"steps": 1000}])
def test_charge_round_costlier_mechanism_is_declined(ledger, guarantee, change):
    assert not ledger.charge_round(guarantee.mechanism.model_copy(update=change), 1)
    assert ledger.read_account().charges == ()


def test_charge_round_other_unit_raises(ledger, guarantee):
    with pytest.raises(ValueError, match="counts by patient"):
        ledger.charge_round(guarantee.mechanism.model_copy(update={"unit": "slice"}), 1)


@pytest.mark.parametrize("content", [None, "", "[]", '{"format": 1}'])
def test_charge_round_missing_or_damaged_file_raises(ledger, guarantee, content):
    ledger.path.unlink() if content is None else ledger.path.write_text(content)
    with pytest.raises(InputError, match="the ε spent is unknown") as raised:
        ledger.charge_round(guarantee.mechanism, 1)
    assert "Restore" not in str(raised.value)


def test_merge_charges_charge_without_run_id_matches_one_run(ledger, guarantee):
    ledger.charge_round(guarantee.mechanism, 1)
    (charge,) = ledger.read_account().charges
    charges = [Charge(**dict(charge) | {"run": run}) for run in ("first", "second")]
    assert ledger.merge_charges(charges) == 1
    assert ledger.merge_charges(charges) == 0
    assert len(ledger.read_account().charges) == 2
