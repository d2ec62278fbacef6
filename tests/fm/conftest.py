import pytest
from support.teams import team_command


@pytest.fixture
def together(monkeypatch):
    def train(size, run, *arguments, threads=1):
        arguments = ["train", "fm", *arguments, "--out", run, "--threads", threads]
        assert team_command(monkeypatch, size, *arguments) == [0] * size
        return run

    return train
