"""The protections that a run has. They are settled as it begins, and it keeps them to its end."""

import logging
from typing import Any, NamedTuple

from looseknit.errors import UsageError, require_extra
from looseknit.federated.embeddings import Choice
from looseknit.federated.options import Mode, Options
from looseknit.federated.settings import PrivacySettings, RoundSettings, WaitSettings

log = logging.getLogger(__name__)

MOST_CLIENTS = 100
"""In a secure round. The server's work grows with their cube."""
_MOST_EXPECTED = 40
"""Of a Poisson draw, which then exceeds `MOST_CLIENTS` with a chance below 1e-15."""
_FEWEST = 3  # of two, each can work out the other's update, and neither can outvote the other
_UNIT_TOLERANCE = 5.0
_PLAIN = "--no-secure, which shows the server each site's update"


class Safeguards(NamedTuple):
    secure: bool
    fewest: int
    """Clients whose updates may be combined."""
    embeddings: Choice
    unit_tolerance: float
    """0 if the clients' scales are not compared."""
    blind: bool
    """Whether a simulation may learn nothing of its clients' data, but for their updates."""


def choose_safeguards(mode: Mode, options: Options) -> Safeguards:
    privacy, rounds = options[PrivacySettings], options[RoundSettings]
    is_robust, secure = rounds.aggregate != "mean", privacy.secure
    if secure is None:
        secure = mode == "serve" and not is_robust
    if privacy.secure_threshold and not secure:
        raise UsageError("--secure-threshold has no effect without --secure.")
    if secure and rounds.sparse:
        raise UsageError(f"A masked update cannot be sparse. Leave --sparse out, or give {_PLAIN}.")
    if is_robust:
        log.warning(
            "--aggregate %s needs plain updates, so there is no secure sum: the server sees each "
            "site's update.",
            rounds.aggregate,
        )
    tolerance = _UNIT_TOLERANCE if rounds.unit_tolerance is None else rounds.unit_tolerance
    return Safeguards(
        secure=secure,
        fewest=_FEWEST if secure or is_robust else 1,
        embeddings=privacy.embeddings,
        unit_tolerance=tolerance,
        blind=privacy.is_differential,
    )


def stored_safeguards(facts: dict[str, Any], options: Options) -> Safeguards:
    if "safeguards" in facts:
        return Safeguards(**facts["safeguards"])
    secure = bool(options[PrivacySettings].secure)  # format 1 had only what was asked for
    return Safeguards(secure, 1 + secure, embeddings="learned", unit_tolerance=0, blind=False)


def fewest_in_a_round(safeguards: Safeguards, options: Options) -> int:
    """A secure sum never opens over fewer than --min-clients, unless fewer are drawn."""
    asked, drawn = options[WaitSettings].min_clients, options[RoundSettings].clients_per_round
    if not asked or not safeguards.secure:
        return safeguards.fewest
    return max(safeguards.fewest, min(asked, drawn or asked))


def require_workable(safeguards: Safeguards, options: Options, population: int) -> None:
    """`population` is 0 for a server whose tokens are yet to be made."""
    rounds, asked = options[RoundSettings], options[WaitSettings].min_clients
    counts = [n for n in (rounds.clients_per_round, asked or population) if n]
    is_short = min(counts, default=_FEWEST) < safeguards.fewest
    if is_short and rounds.aggregate != "mean":
        raise UsageError(f"--aggregate {rounds.aggregate} needs {_FEWEST} sites a round, or more.")
    if not safeguards.secure:
        return
    require_extra("federated", "Crypto")
    most = _most_in_a_round(options, population)
    if (is_short and not asked) or (rounds.clients_per_round or population) > most:
        raise UsageError(
            f"Here the secure sum takes {safeguards.fewest} to {most} sites a round. Change their "
            f"number or --clients-per-round, or give {_PLAIN}."
        )
    if is_short:
        raise UsageError(
            f"The secure sum needs --min-clients and --clients-per-round of {safeguards.fewest} or "
            f"more. Raise them, or give {_PLAIN}."
        )


def require_secure_under_noise(safeguards: Safeguards, options: Options, population: int) -> None:
    """The server adds the noise, so without the secure sum it would see each update bare."""
    count = options[RoundSettings].clients_per_round or population
    could = _FEWEST <= count <= _most_in_a_round(options, population)
    if options[PrivacySettings].hides_clients and could and not safeguards.secure:
        raise UsageError("Differential privacy implies the secure sum. Leave --no-secure out.")


def _most_in_a_round(options: Options, population: int) -> int:
    is_drawn = options[PrivacySettings].hides_clients and population > MOST_CLIENTS
    return _MOST_EXPECTED if is_drawn else MOST_CLIENTS
