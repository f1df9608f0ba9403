"""A privacy budget and every charge against it. A charge is never refunded."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import quote

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import save_file

from fedmaf_flwr.config.schema import FrozenModel, Mechanism, PrivacyUnit
from fedmaf_flwr.config.schema.privacy import Accountant
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.storage.files import write_atomically, write_text
from fedmaf_flwr.storage.formats import StoredFormat
from fedmaf_flwr.storage.tensors import open_tensor_file

LEDGER_FORMAT = StoredFormat("ledger")
LEDGER_DIRECTORY = "ledgers"
Arrays = Sequence[NDArray[np.float32]]
_LOST_LEDGER_REMEDY = (
    "Without this ledger the ε spent is unknown, and an older copy would understate it. If it "
    "was moved, move it back. Otherwise treat the budget of these patients as spent. A "
    "simulation can start over with --force."
)


class Charge(FrozenModel):
    """The steps of one round."""

    round: int
    sample_rate: float
    sigma: float
    steps: int
    accountant: Accountant = "rdp"
    run: str | None = None  # The run's id, at a real site. Release 0.1 did not record it.


class Account(FrozenModel):
    """The content of a ledger."""

    format: int = LEDGER_FORMAT.version
    unit: PrivacyUnit
    epsilon: float  # The budget.
    delta: float
    charges: tuple[Charge, ...] = ()

    @property
    def steps(self) -> int:
        return sum(charge.steps for charge in self.charges)

    @property
    def epsilon_spent(self) -> float:
        if not self.charges:
            return 0.0
        from fedmaf_flwr.privacy.accountant import compute_epsilon  # Opacus imports torch.

        history = ((charge.sample_rate, charge.sigma, charge.steps) for charge in self.charges)
        uses_pld = all(charge.accountant == "pld" for charge in self.charges)
        return compute_epsilon(history, self.delta, "pld" if uses_pld else "rdp")

    @property
    def is_within_budget(self) -> bool:
        return self.epsilon_spent <= self.epsilon

    def add_charge(self, mechanism: Mechanism, round_number: int, run: str | None = None) -> Self:
        """Return a copy that is charged for `mechanism` in `round_number` of `run`."""
        if mechanism.unit != self.unit:
            raise ValueError(f"The ledger counts by {self.unit}, not by {mechanism.unit}.")
        steps = mechanism.model_dump(include={"sample_rate", "sigma", "steps", "accountant"})
        charge = Charge(round=round_number, run=run, **steps)
        return self.model_copy(update={"charges": (*self.charges, charge)})


@dataclass(frozen=True)
class Ledger:
    """An Account in the JSON file `path`, and the last reply that it paid for."""

    path: Path

    @classmethod
    def from_run_directory(cls, run_directory: Path, site: str) -> Self:
        """Return the ledger of the simulated `site` in `run_directory`."""
        return cls(run_directory / LEDGER_DIRECTORY / f"site-{quote(site, safe='')}.json")

    def read_account(self) -> Account:
        """Read the file. A missing ledger is an error, or deleting it would renew the budget."""
        return LEDGER_FORMAT.read_file(self.path, Account, _LOST_LEDGER_REMEDY)

    def write_account(self, account: Account) -> None:
        """Replace the file with `account`."""
        write_text(self.path, account.model_dump_json(indent=1, exclude_none=True) + "\n")

    def charge_round(self, mechanism: Mechanism, round_number: int, run: str | None = None) -> bool:
        """Record the steps of `mechanism` for `round_number` of `run`, before any is taken.

        Returns False, and records nothing, if they would exceed the budget.
        """
        with self._lock:
            account = self.read_account().add_charge(mechanism, round_number, run)
            if is_within_budget := account.is_within_budget:
                self.write_account(account)
            return is_within_budget

    def merge_charges(self, charges: Iterable[Charge]) -> int:
        """Add those of `charges` that the ledger lacks, whatever its budget. Return their count."""
        with self._lock:
            account, missing = self.read_account(), []
            unmatched = Counter(account.charges)
            for charge in charges:
                candidates = (charge, charge.model_copy(update={"run": None}))
                if match := next((key for key in candidates if unmatched[key] > 0), None):
                    unmatched[match] -= 1
                else:
                    missing.append(charge)
            if missing:
                merged = (*account.charges, *missing)
                self.write_account(account.model_copy(update={"charges": merged}))
            return len(missing)

    def set_budget(self, unit: PrivacyUnit, epsilon: float, delta: float) -> None:
        """Change the budget to (`epsilon`, `delta`). `unit` is fixed by the first charge."""
        with self._lock:
            account = self.read_account()
            if account.charges and account.unit != unit:
                raise InputError(
                    f"The ledger '{self.path}' has spent its ε by {account.unit}, which does not "
                    f"compose with ε by {unit}. Keep the policy's privacy at {account.unit}."
                )
            updated = account.model_copy(update={"unit": unit, "epsilon": epsilon, "delta": delta})
            if updated != account:
                self.write_account(updated)

    def cache_reply(self, request_digest: str, arrays: Arrays) -> None:
        """Store `arrays` as the reply to the request with `request_digest`."""
        tensors = {str(index): array for index, array in enumerate(arrays)}
        with write_atomically(self._reply_path) as temporary_path:
            save_file(tensors, temporary_path, metadata={"request": request_digest})

    def read_cached_reply(self, request_digest: str) -> Arrays:
        """Return the last reply if it was to `request_digest`. Resending it costs no ε."""
        try:
            with open_tensor_file(self._reply_path, "np") as reply:
                if reply.metadata()["request"] != request_digest:
                    return []
                return [reply.get_tensor(name) for name in sorted(reply.keys(), key=int)]
        except OSError, SafetensorError:
            return []

    @property
    def _reply_path(self) -> Path:
        return self.path.with_suffix(".reply")

    @property
    def _lock(self) -> FileLock:
        return FileLock(self.path.with_suffix(".lock"))
