import pytest

from looseknit import UsageError
from looseknit.training.config_file import ConfigFile
from looseknit.training.settings import LoopSettings


def read(folder, data, **given):
    (folder / "a.toml").write_bytes(data)
    return ConfigFile(str(folder / "a.toml"), [LoopSettings]).under(LoopSettings(**given))


@pytest.mark.parametrize(
    "data",
    [
        b"batch_size = 8\nepochs = 3",
        b"\xef\xbb\xbfbatch-size = 8\r\n\r\nEpochs = 3\r\n",
        b'batch_size = "8"\nepochs = 3.0',
    ],
)
def test_options_win_over_the_file_however_it_was_saved(tmp_path, data):
    assert read(tmp_path, data, epochs=10) == LoopSettings(batch_size=8, epochs=10)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"epoch = 3", 'Did you mean "epochs"'),
        (b"epochs = 0", "epochs is 0"),
        (b"lr = nan", "lr is nan"),
        (b"\nlr = 0,1", "line 2"),
        (b"[train]\nlr = 1", r"remove \[train\]"),
        (b"batch-size = 1\nbatch_size = 2", "twice"),
        ("lr = 1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(tmp_path, data, words):
    with pytest.raises(UsageError, match=f"a.toml.*{words}"):
        read(tmp_path, data)
