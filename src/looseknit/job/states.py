"""Every transition of a worker's life, as two tables of (state, event) -> (state, actions)."""

from enum import Enum, auto


class Standing(Enum):
    """In the group."""

    STARTING = auto()
    RESUMING = auto()
    """A member with a checkpoint's state, whose loop has yet to come to where that was saved."""
    MEMBER = auto()
    LEFT_OUT = auto()
    """It neither mixes, comes to barriers nor saves. Nor do the next two."""
    JOINING = auto()
    """It waits for a member's state."""
    CATCHING_UP = auto()
    """It has that state, and its loop has yet to come to where that member was."""
    FINISHED = auto()


class Place(Enum):
    """In the loop. A gap is where nothing is half done, so that a worker can save or stop."""

    OUTSIDE_EPOCHS = auto()
    BEFORE_BATCHES = auto()
    """In an epoch whose training loader has not begun, if it has one."""
    IN_BATCH = auto()
    STEPPED = auto()
    """The optimizer has stepped since the last batch came."""
    AFTER_BATCHES = auto()
    AFTER_LAST_STEP = auto()
    IN_STEPS = auto()
    """In `job.steps`."""


class Occurrence(Enum):
    LOADED = auto()
    """It has its state, which is from outside `job.epochs`, or is the first."""
    LOADED_IN_EPOCHS = auto()
    REACHED_POSITION = auto()
    COUNTED_STEPS = auto()
    """The loop has asked for `job.step`, or taken a step, so its set-up is over."""
    EXCLUDED = auto()
    MAY_REJOIN = auto()
    """The loop is where it can take another's state."""
    AVERAGED_FOR_GOOD = auto()

    EPOCH_BEGAN = auto()
    BATCHES_BEGAN = auto()
    BATCH_CAME = auto()
    STEP_TAKEN = auto()
    BATCHES_ENDED = auto()
    BATCHES_ONLY_READ = auto()
    """They ended with no step, so that loader was not the one to train from."""
    EPOCH_ENDED = auto()
    STEPS_BEGAN = auto()
    STEP_ENDED = auto()
    """The body of a loop over `job.steps` has."""
    LOOP_LEFT = auto()


class Action(Enum):
    SET_RANDOM_STATES = auto()
    FETCH_STATE = auto()
    REJOIN_IF_LEFT_OUT = auto()
    SAVE_IF_ASKED = auto()
    ADMIT_CANDIDATES = auto()


Actions = tuple[Action, ...]
APART = frozenset({Standing.LEFT_OUT, Standing.JOINING, Standing.CATCHING_UP})
BEHIND_ITS_STATE = frozenset({Standing.RESUMING, Standing.CATCHING_UP})

_S, _P, _O, _A = Standing, Place, Occurrence, Action

STANDINGS: dict[tuple[Standing, Occurrence], tuple[Standing, Actions]] = {
    (_S.STARTING, _O.LOADED): (_S.MEMBER, ()),
    (_S.STARTING, _O.LOADED_IN_EPOCHS): (_S.RESUMING, ()),
    (_S.STARTING, _O.EXCLUDED): (_S.LEFT_OUT, ()),
    (_S.RESUMING, _O.REACHED_POSITION): (_S.MEMBER, (_A.SET_RANDOM_STATES,)),
    (_S.RESUMING, _O.EXCLUDED): (_S.LEFT_OUT, ()),
    (_S.MEMBER, _O.REACHED_POSITION): (_S.MEMBER, (_A.SET_RANDOM_STATES,)),
    (_S.MEMBER, _O.COUNTED_STEPS): (_S.MEMBER, (_A.SET_RANDOM_STATES,)),
    (_S.MEMBER, _O.EXCLUDED): (_S.LEFT_OUT, ()),
    (_S.MEMBER, _O.AVERAGED_FOR_GOOD): (_S.FINISHED, ()),
    (_S.LEFT_OUT, _O.MAY_REJOIN): (_S.JOINING, (_A.FETCH_STATE,)),
    (_S.JOINING, _O.LOADED): (_S.MEMBER, ()),
    (_S.JOINING, _O.LOADED_IN_EPOCHS): (_S.CATCHING_UP, ()),
    (_S.CATCHING_UP, _O.REACHED_POSITION): (_S.MEMBER, (_A.SET_RANDOM_STATES,)),
    (_S.CATCHING_UP, _O.EXCLUDED): (_S.LEFT_OUT, ()),
}

_GAP = (_A.SAVE_IF_ASKED, _A.ADMIT_CANDIDATES)
# In an epoch but outside its batches, a newcomer would repeat the epoch while the others waited.
_GAP_WITHOUT_NEWCOMERS = (_A.SAVE_IF_ASKED,)

PLACES: dict[tuple[Place, Occurrence], tuple[Place, Actions]] = {
    (_P.OUTSIDE_EPOCHS, _O.STEP_TAKEN): (_P.OUTSIDE_EPOCHS, (_A.REJOIN_IF_LEFT_OUT, *_GAP)),
    (_P.BEFORE_BATCHES, _O.STEP_TAKEN): (_P.BEFORE_BATCHES, _GAP_WITHOUT_NEWCOMERS),
    (_P.BEFORE_BATCHES, _O.BATCHES_BEGAN): (_P.IN_BATCH, ()),
    (_P.IN_BATCH, _O.STEP_TAKEN): (_P.STEPPED, ()),
    (_P.IN_BATCH, _O.BATCHES_ENDED): (_P.AFTER_BATCHES, ()),
    (_P.IN_BATCH, _O.BATCHES_ONLY_READ): (_P.BEFORE_BATCHES, ()),
    (_P.STEPPED, _O.BATCH_CAME): (_P.IN_BATCH, _GAP),
    (_P.STEPPED, _O.BATCHES_ENDED): (_P.AFTER_BATCHES, ()),
    # One step after the batches is the last of an accumulation, and the epoch is about to end.
    (_P.AFTER_BATCHES, _O.STEP_TAKEN): (_P.AFTER_LAST_STEP, ()),
    (_P.AFTER_LAST_STEP, _O.STEP_TAKEN): (_P.AFTER_LAST_STEP, _GAP_WITHOUT_NEWCOMERS),
    (_P.OUTSIDE_EPOCHS, _O.STEPS_BEGAN): (_P.IN_STEPS, ()),
    (_P.IN_STEPS, _O.STEP_ENDED): (_P.IN_STEPS, (_A.REJOIN_IF_LEFT_OUT, *_GAP)),
    **{(place, _O.EPOCH_BEGAN): (_P.BEFORE_BATCHES, ()) for place in Place},
    **{(place, _O.EPOCH_ENDED): (_P.OUTSIDE_EPOCHS, _GAP) for place in Place},
    **{(place, _O.LOOP_LEFT): (_P.OUTSIDE_EPOCHS, ()) for place in Place},
}


def next_standing(standing: Standing, event: Occurrence) -> tuple[Standing, Actions]:
    """What the table does not list changes nothing."""
    return STANDINGS.get((standing, event), (standing, ()))


def next_place(place: Place, event: Occurrence) -> tuple[Place, Actions]:
    return PLACES.get((place, event), (place, ()))
