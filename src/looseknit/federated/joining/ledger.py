"""The privacy that a site has spent. It is on the site's disk before what it paid for leaves."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

import torch

from looseknit.errors import UsageError
from looseknit.federated.layout import State
from looseknit.federated.messages import Payload, RefusedError
from looseknit.federated.plan import Account, Plan
from looseknit.federated.updates import Update
from looseknit.files.paths import read_whole, replacing
from looseknit.files.remote import is_remote

log = logging.getLogger(__name__)


class Ledger:
    """It keeps the last update too, so that a round that is repeated costs nothing."""

    def __init__(self, folder: Path, has_spent: bool) -> None:
        """`has_spent` is what the site's record says."""
        self._path, self._last = folder / "privacy.safetensors", Payload()
        self.accounts: dict[str, Account] = {}
        """By run."""
        if not self._path.exists() and not has_spent:
            return
        try:
            saved = Payload.decode(read_whole(self._path))
            self.accounts = {run: Account(**one) for run, one in saved.fields["accounts"].items()}
            self._last = Payload({"asked": saved.fields["asked"]}, saved.tensors)
        except (RefusedError, ValueError, KeyError, TypeError):
            raise UsageError(
                f"{self._path} is damaged or missing, so the privacy that this site has spent is "
                "not known. Restore it."
            ) from None

    def admit(self, plan: Plan, overwrite: bool, began_without_noise: bool = False) -> None:
        """Refuses a plan under which more would be spent than the site has agreed to."""
        if (account := self.accounts.get(plan.run)) or began_without_noise:
            if (account.terms if account else None) != plan.example_privacy:
                raise UsageError(
                    "The server has changed this run's privacy since this site joined it, so "
                    "nothing was sent. Ask its operator why."
                )
        elif self.accounts and not overwrite:
            raise UsageError(
                f"{self._path.parent} has spent ε = {self.epsilon():.3g} on another run, and this "
                "one would add to that. If that is agreed, add --overwrite."
            )

    def open(self, plan: Plan, examples: int, most: float | None) -> Account:
        """`most` bounds the ε of all of this folder's runs together."""
        from looseknit.federated.privacy import accounting

        account = self.accounts.get(plan.run) or accounting.open_account(plan, examples)
        others = [one for run, one in self.accounts.items() if run != plan.run]
        whole = account.model_copy(update={"spent": account.rounds})
        if most and (total := accounting.epsilon_of([*others, whole])) > most:
            raise UsageError(f"This site would have spent ε = {total:.3g}, so nothing was sent.")
        self._save(plan.run, account, self._last)
        return account

    def epsilon(self, run: str | None = None) -> float:
        """Of that run at its own δ, or else of all at the usual one."""
        from looseknit.federated.privacy.accounting import epsilon_of

        if run:
            return epsilon_of([self.accounts[run]], self.accounts[run].terms.delta)
        return epsilon_of(list(self.accounts.values()))

    def paid_for(self, run: str, round: int, start: State, train: Callable[[], Update]) -> Update:
        """Training that is cut short has shown nothing, so it is charged when it is done."""
        account, digest = self.accounts[run], hashlib.sha256(f"{run} {round}".encode())
        for name in sorted(start):
            digest.update(start[name].cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
        if self._last.fields.get("asked") != digest.hexdigest():
            if account.spent >= account.rounds:
                log.warning("Round %d: this site's privacy budget is spent.", round)
                raise RefusedError("its privacy budget is spent")
            last = Payload({"asked": digest.hexdigest()}, {"update": train().change.clone()})
            self._save(run, account.model_copy(update={"spent": account.spent + 1}), last)
        return Update(self._last.tensors["update"], account.examples, 0.0)

    def _save(self, run: str, account: Account, last: Payload) -> None:
        accounts = self.accounts | {run: account}
        fields = {"accounts": {name: one.model_dump() for name, one in accounts.items()}}
        saved = Payload(fields | {"asked": last.fields.get("asked")}, last.tensors)
        with replacing(self._path) as draft:
            draft.write_bytes(saved.encode())
        if not is_remote(self._path):
            _flush_names(self._path.parent)
        self.accounts, self._last = accounts, last


def _flush_names(folder: Path) -> None:
    """Or a power cut could bring the earlier account back."""
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
