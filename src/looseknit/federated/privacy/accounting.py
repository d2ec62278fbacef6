"""The privacy that rounds spend: Rényi accounting of the Poisson-sampled Gaussian, by opacus."""

import bisect
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

from opacus.accountants import RDPAccountant
from opacus.accountants.analysis import rdp
from opacus.accountants.utils import get_noise_multiplier

from looseknit.errors import UsageError
from looseknit.federated.plan import Account, Plan, Privacy
from looseknit.federated.privacy.randomness import gaussian
from looseknit.federated.settings import PrivacySettings, RoundSettings

DEFAULT_DELTA = 1e-5
_ORDERS = (*RDPAccountant.DEFAULT_ALPHAS, 96, 128, 192, 256, 512, 1024)  # for a small ε
_WHOLE_ORDERS = tuple(order for order in _ORDERS if order % 1 == 0)  # far quicker, and no tighter
_COUNT_NOISE = 20  # over ε. The count then takes a few hundredths of the budget
_NOISES = [0.1 * 1.005**n for n in range(2800)]
_OUT_OF_REACH = "No noise meets so small a --dp-epsilon. Raise it or --dp-delta."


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
    return _epsilon([(privacy.rate, privacy.noise, rounds)], delta or privacy.delta, _ORDERS)


def most_epsilon(privacy: Privacy, rounds: int, delta: float | None = None) -> float:
    return epsilon(privacy, affordable_rounds(privacy, rounds), delta)


def open_account(plan: Plan, examples: int) -> Account:
    """With the least noise that keeps the count of examples and all rounds within the budget."""
    terms = plan.example_privacy
    assert terms
    count_noise, rounds = _COUNT_NOISE / min(terms.budget, 10), plan.rounds.rounds
    told = max(round(examples + count_noise * gaussian(1).item()), 1)
    batches = math.ceil(told / plan.step.step_size)
    steps = batches * plan.rounds.local_epochs

    def is_enough(noise: float) -> bool:
        history = [(1.0, count_noise, 1), (1 / batches, noise, steps * rounds)]
        return _epsilon(history, terms.delta, _WHOLE_ORDERS) <= terms.budget

    if (least := bisect.bisect(_NOISES, False, key=is_enough)) == len(_NOISES):
        raise UsageError(_OUT_OF_REACH)
    return Account(
        terms=terms,
        examples=told,
        count_noise=count_noise,
        rate=1 / batches,
        noise=_NOISES[least],
        steps=steps,
        rounds=rounds,
    )


def epsilon_of(accounts: Sequence[Account], delta: float = DEFAULT_DELTA) -> float:
    """What they have spent together."""
    history = [(1.0, one.count_noise, 1) for one in accounts]
    history += [(one.rate, one.noise, one.steps * one.spent) for one in accounts if one.spent]
    return _epsilon(history, delta, _ORDERS)


def affords(privacy: Privacy, rounds: int) -> bool:
    return privacy.budget is None or epsilon(privacy, rounds) <= privacy.budget


def affordable_rounds(privacy: Privacy, most: int) -> int:
    return bisect.bisect(range(1, most + 1), False, key=lambda rounds: not affords(privacy, rounds))


def _epsilon(
    history: Sequence[tuple[float, float, int]], delta: float, orders: tuple[float, ...]
) -> float:
    """As opacus's accountant does, but remembering each (rate, noise), which is slow."""
    spent = sum(_one_step(rate, noise, orders) * steps for rate, noise, steps in history)
    with warnings.catch_warnings(action="ignore"):  # that another order might give a tighter bound
        return float(rdp.get_privacy_spent(orders=orders, rdp=spent, delta=delta)[0])


@functools.cache
def _one_step(rate: float, noise: float, orders: tuple[float, ...]) -> Any:
    return rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=orders)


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
        raise UsageError(_OUT_OF_REACH) from None
