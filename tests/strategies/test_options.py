import pytest

from looseknit import UsageError
from looseknit.strategies.registry import create_strategy


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("gosip", {}, 'Did you mean "gossip"'),
        ("gossip", {"topology": "ring"}, "--topology has no effect on gossip"),
        ("sgp", {"tau": 2}, "use --strategy osgp"),
        ("sgp", {"topology": "rign"}, 'Did you mean "ring"'),
        ("osgp", {"tau": -1}, "0 or more"),
        ("dpsgd", {"topology": "n-peer-exponential"}, "symmetric"),
        ("dpsgd", {"peers": "0:2,5:1"}, "symmetric"),
        ("adpsgd", {"topology": "ring"}, "bipartite"),
        ("local", {"sync_every": 0}, "1 or more"),
        ("diloco", {"outer_momentum": 1.0}, "outer_momentum"),
        ("allreduce", {"powersgd_rank": 2}, "no effect"),
        ("allreduce", {"compression": "zip"}, "fp16"),
    ],
)
def test_settings_that_cannot_work_are_refused(name, options, words):
    with pytest.raises(UsageError, match=words):
        create_strategy(name, **options)
