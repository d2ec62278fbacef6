"""Long lists of cases that each cost real processes."""

import pytest


def usually(cases, *chosen):
    """`make test` runs those that are chosen, and `make test-all` the rest too."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in chosen else pytest.mark.exhaustive,
        )
        for case in cases
    ]
