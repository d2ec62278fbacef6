import logging

import pytest


@pytest.fixture
def logged(caplog, monkeypatch):
    """As `caplog`, though an earlier command has kept the package's logs to itself."""
    monkeypatch.setattr(logging.getLogger("looseknit"), "propagate", True)
    return caplog
