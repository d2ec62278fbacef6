import pytest

from looseknit.cluster.ledger import Reading, Status
from looseknit.cluster.lookout import Lookout
from looseknit.cluster.membership import Membership


@pytest.mark.parametrize(
    ("lag", "link_closed", "allowed"),
    [(0, False, 10), (2, False, 18), (10, False, 30), (0, True, 2), (2, True, 10)],
)
def test_silence_is_forgiven_for_longer_behind_a_full_link(lag, link_closed, allowed):
    lookout, verdicts = Lookout(Membership(2), timeout=10), []
    for second in range(allowed + 2):
        statuses = {0: Status(beat=1 + second), 1: Status(beat=1, lag=lag)}
        verdicts.append(list(lookout.look(Reading(None, statuses, []), second, pauses=0)))
        if link_closed and not second:
            lookout.suspect(1)
    assert verdicts == [[]] * (allowed + 1) + [[1]]
