"""The privacy that rounds spend: Rényi accounting of the Poisson-sampled Gaussian, by opacus."""

import bisect
import functools
import warnings
from typing import Any

from opacus.accountants import RDPAccountant
from opacus.accountants.analysis import rdp
from opacus.accountants.utils import get_noise_multiplier

from looseknit.errors import UsageError
from looseknit.federated.plan import Privacy
from looseknit.federated.settings import PrivacySettings, RoundSettings

DEFAULT_DELTA = 1e-5
_ORDERS = [*RDPAccountant.DEFAULT_ALPHAS, 96, 128, 192, 256, 512, 1024]  # for a small ε


def choose_privacy(settings: PrivacySettings, rounds: RoundSettings, population: int) -> Privacy:
    expected, delta = min(rounds.clients_per_round or population, population), settings.dp_delta
    rate, delta, budget = expected / population, delta or DEFAULT_DELTA, settings.dp_epsilon
    noise = settings.dp_noise or _noise_for(budget, delta, rate, rounds.rounds)
    clip = settings.dp_clip or 1.0
    privacy = Privacy(
        clip=clip, noise=noise, rate=rate, expected=expected, delta=delta, budget=budget
    )
    if not affords(privacy, 1):
        raise UsageError(
            f"One round spends ε = {epsilon(privacy, 1):.3g}, which is over --dp-epsilon. "
            "Raise --dp-noise, or lower --clients-per-round."
        )
    return privacy


def epsilon(privacy: Privacy, rounds: int, delta: float | None = None) -> float:
    spent = _one_round(privacy.rate, privacy.noise) * rounds
    with warnings.catch_warnings(action="ignore"):  # that another order might give a tighter bound
        return float(
            rdp.get_privacy_spent(orders=_ORDERS, rdp=spent, delta=delta or privacy.delta)[0]
        )


def affords(privacy: Privacy, rounds: int) -> bool:
    return privacy.budget is None or epsilon(privacy, rounds) <= privacy.budget


def affordable_rounds(privacy: Privacy, most: int) -> int:
    return bisect.bisect(range(1, most + 1), False, key=lambda rounds: not affords(privacy, rounds))


@functools.cache
def _one_round(rate: float, noise: float) -> Any:
    return rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=_ORDERS)


def _noise_for(budget: float | None, delta: float, rate: float, rounds: int) -> float:
    try:
        with warnings.catch_warnings(action="ignore"):
            return get_noise_multiplier(
                target_epsilon=budget,
                target_delta=delta,
                sample_rate=rate,
                steps=rounds,
                accountant="rdp",
                alphas=_ORDERS,
                epsilon_tolerance=min(0.01, (budget or 1) / 100),
            )
    except ValueError:
        raise UsageError(
            "No noise meets so small a --dp-epsilon. Raise it or --dp-delta."
        ) from None
