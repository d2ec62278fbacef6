import re

import pytest
from support.commands import ROOT

from looseknit.job.states import STANDINGS, Action, Occurrence, Place, Standing, next_place


def gaps(script):
    """For each event, "s" if a worker may save there, and "a" if it may also admit a newcomer."""
    place, marks = Place.OUTSIDE_EPOCHS, []
    for name in script.split():
        place, actions = next_place(place, Occurrence[name])
        admits, saves = Action.ADMIT_CANDIDATES in actions, Action.SAVE_IF_ASKED in actions
        marks.append("a" if admits else "s" if saves else "-")
    return "".join(marks)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("STEP_TAKEN STEP_TAKEN", "aa"),
        ("EPOCH_BEGAN STEP_TAKEN EPOCH_ENDED", "-sa"),
        ("EPOCH_BEGAN BATCHES_BEGAN BATCH_CAME STEP_TAKEN BATCH_CAME", "----a"),
        (
            "EPOCH_BEGAN BATCHES_BEGAN BATCH_CAME BATCH_CAME STEP_TAKEN STEP_TAKEN BATCH_CAME",
            "------a",
        ),
        ("EPOCH_BEGAN BATCHES_BEGAN BATCHES_ENDED STEP_TAKEN STEP_TAKEN EPOCH_ENDED", "----sa"),
        ("EPOCH_BEGAN BATCHES_BEGAN BATCHES_ONLY_READ STEP_TAKEN LOOP_LEFT STEP_TAKEN", "---s-a"),
        ("STEPS_BEGAN STEP_TAKEN STEP_TAKEN STEP_ENDED LOOP_LEFT STEP_TAKEN", "---a-a"),
    ],
    ids=["plain", "own loader", "our loader", "accumulation", "steps after", "a look", "by steps"],
)
def test_a_gap_comes_only_where_nothing_is_half_done(script, expected):
    assert gaps(script) == expected


@pytest.mark.parametrize("start", Standing)
def test_the_finish_can_be_reached_from_every_standing(start):
    reached = {start}
    for _ in Standing:
        reached |= {then for (now, _), (then, _) in STANDINGS.items() if now in reached}
    assert Standing.FINISHED in reached


def test_the_diagram_in_the_docs_has_the_tables_arrows():
    text = (ROOT / "docs" / "architecture.md").read_text()
    drawn = set(re.findall(r"^ +([A-Z_]+) --> ([A-Z_]+)", text, re.MULTILINE))
    assert drawn == {(now.name, then.name) for (now, _), (then, _) in STANDINGS.items()}
