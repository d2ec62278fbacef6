import pytest
import torch
from support.memory import Wires

from looseknit.strategies.gossip.graph import neighbours


def links(wires):
    workers = wires.membership.members
    return {(a, b) for a in workers for b in neighbours(a, workers, wires.size)}


@pytest.mark.parametrize(("size", "most"), [(2, 1), (3, 2), (4, 2), (8, 4), (64, 6), (256, 8)])
def test_few_links_that_both_ends_know_mix_everyone_quickly(size, most):
    graph = torch.zeros(size, size)
    for a, b in links(Wires(size)):
        graph[a, b] = 1
    assert graph.equal(graph.T)
    assert graph.sum(0).max() == most
    gap = torch.linalg.eigvalsh(graph.sum(0).diag() - graph)[1] / (most + 1)
    assert gap > 0.03  # a ring of 256 has 0.0002


@pytest.mark.parametrize("size", [4, 8, 40])
def test_a_change_of_members_leaves_the_other_links_alone(size):
    wires = Wires(size)
    rings = len(neighbours(0, range(size), size)) // 2
    before = links(wires)
    wires.lose(2)
    after = links(wires)
    assert after >= {link for link in before if 2 not in link}
    assert len(after - before) <= 2 * rings
    newcomer = wires.admit(2).id
    assert all(newcomer in link for link in links(wires) - after)
