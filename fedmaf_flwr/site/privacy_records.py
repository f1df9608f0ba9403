"""A site's privacy spending: a ledger for each run, and one for the total over all runs."""

import logging
from dataclasses import dataclass

from fedmaf_flwr.config.schema import Mechanism
from fedmaf_flwr.data.assignment import get_patient_ids
from fedmaf_flwr.networking.run_parameters import PrivacyBudget
from fedmaf_flwr.privacy.ledger import LEDGER_DIRECTORY, Account, Charge, Ledger
from fedmaf_flwr.site.dataset import SiteDataset
from fedmaf_flwr.site.directory import SiteDirectory
from fedmaf_flwr.site.policy import Policy
from fedmaf_flwr.site.run_records import find_patients, read_run_records

_log = logging.getLogger("fedmaf.site")


@dataclass(frozen=True)
class _RunLedger(Ledger):
    """Charges a round to the site's `total` first, and then to the run `run_id`."""

    run_id: str
    total: Ledger | None

    def charge_round(self, mechanism: Mechanism, round_number: int, run: str | None = None) -> bool:
        if self.total and not (
            self.read_account().add_charge(mechanism, round_number).is_within_budget
            and self.total.charge_round(mechanism, round_number, self.run_id)
        ):
            return False
        return super().charge_round(mechanism, round_number, self.run_id)


def open_total_ledger(site: SiteDirectory, policy: Policy) -> Ledger | None:
    """Return the total ledger of `site` with the budget of `policy`, or None if it has none.

    Rounds that only the run ledgers record are charged first, so an older copy gains nothing.
    """
    if policy.privacy == "none" or policy.epsilon is None:
        return None
    site.ledger.set_budget(policy.privacy, policy.epsilon, policy.delta)
    charges: list[Charge] = []
    for path in sorted((site.path / LEDGER_DIRECTORY).glob("run-*.json")):
        if (account := Ledger(path).read_account()).unit == policy.privacy:
            run = {"run": path.stem.removeprefix("run-")}
            charges += (charge.model_copy(update=run) for charge in account.charges)
    if missing_count := site.ledger.merge_charges(charges):
        _log.warning(
            "Warning: '%s' lacked %d rounds that the run ledgers record: it is an older copy, or "
            "they ran before the policy required privacy. They are now charged to it.",
            site.ledger.path,
            missing_count,
        )
    return site.ledger


def open_run_ledger(
    site: SiteDirectory,
    run_id: str,
    mechanism: Mechanism,
    budget: PrivacyBudget,
    total: Ledger | None,
) -> Ledger:
    """Return the ledger of `run_id` at `site`, created for `mechanism` and `budget` if it is new.

    Its charges also go to `total`.
    """
    ledger = _RunLedger(site.path / LEDGER_DIRECTORY / f"run-{run_id}.json", run_id, total)
    if not ledger.path.exists():
        for reply_path in ledger.path.parent.glob("*.reply"):  # Each is as large as a model.
            reply_path.unlink()
        ledger.write_account(
            Account(unit=mechanism.unit, epsilon=budget.epsilon, delta=budget.delta)
        )
    if total:  # The run's own file may be the older copy.
        charges = total.read_account().charges
        ledger.merge_charges(charge for charge in charges if charge.run == run_id)
    return ledger


def describe_privacy_spending(site: SiteDirectory, policy: Policy, dataset: SiteDataset) -> str:
    """State the ε that `site` has spent under `policy`, and for whom in `dataset` it holds."""
    if not (ledger := open_total_ledger(site, policy)):
        return "no total ε is claimed, since the policy does not require differential privacy"
    keys = {
        key
        for record in read_run_records(site)
        for part, protection in record.releases or ()
        if protection != policy.privacy
        for key in record.get_keys(part)
    }
    patient_count = len(get_patient_ids(dataset.parts["train"]))
    unprotected_count = len(find_patients(dataset.parts["train"], keys))
    spending = f"ε spent so far: {ledger.read_account().epsilon_spent:.2f}"
    if not unprotected_count:
        return spending
    text = (
        f"no total ε holds for {unprotected_count:,} of {patient_count:,} training patients, "
        f"since earlier runs released results about them without privacy={policy.privacy}"
    )
    return text if unprotected_count == patient_count else f"{text}. For the others, {spending}"
