import pytest

from looseknit import UsageError
from looseknit.strategies.peers import parse_peers
from looseknit.strategies.topologies import TOPOLOGIES

SIZES = [1, 2, 3, 4, 5, 8, 33]


@pytest.mark.parametrize(
    ("name", "peers", "rounds"),
    [
        ("n-peer-exponential", 1, [(1,), (2,), (4,), (8,), (1,)]),
        ("n-peer-exponential", 2, [(1, 2), (3, 6), (8, 9), (1, 2)]),
        ("directed-exponential", 1, [(1,), (9,), (2,), (8,), (4,), (6,), (8,), (2,), (1,)]),
        ("bipartite-exponential", 2, [(1, 9), (3, 7), (5,), (1, 9)]),
        ("directed-linear", 2, [(1, 9), (3, 7), (5,), (3, 7), (1, 9)]),
        ("bipartite-linear", 1, [(1,), (9,), (3,), (7,), (5,)]),
        ("ring", 1, [(1,), (9,), (1,)]),
    ],
)
def test_worker_0_of_10_walks_the_published_offsets(name, peers, rounds):
    assert [TOPOLOGIES[name].graph(10, k, peers)[0] for k in range(len(rounds))] == rounds


@pytest.mark.parametrize("name", TOPOLOGIES)
@pytest.mark.parametrize("size", SIZES)
def test_a_topology_is_what_it_declares(name, size):
    topology = TOPOLOGIES[name]
    for round_ in range(2 * size):
        graph = topology.graph(size, round_, peers=2)
        edges = {(sender, receiver) for sender in range(size) for receiver in graph[sender]}
        assert all(a != b and b in topology.neighbours(a, size, 2) for a, b in edges)
        assert not topology.two_way or edges == {(b, a) for a, b in edges}
        assert not topology.bipartite or all((a + b) % 2 for a, b in edges)


@pytest.mark.parametrize("peers", ["0:1,30:2", " 30 : 2, 0:1", {0: 1, 30: 2}, "1,30:2"])
def test_a_schedule_of_peers_can_be_written_in_several_ways(peers):
    assert parse_peers(peers) == {0: 1, 30: 2}


@pytest.mark.parametrize("peers", [0, -1, "", "two", "5:2", "0:1,0:2", "0:1;3:2", 1.5, 10**6])
def test_a_bad_schedule_of_peers_is_refused(peers):
    with pytest.raises(UsageError, match="0:1,30:2"):
        parse_peers(peers)
