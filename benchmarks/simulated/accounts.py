"""Keeps account of every move of the weights, to show that their sum is kept."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from unittest import mock

import torch

from looseknit.cluster import collectives
from looseknit.cluster.group import Group
from looseknit.job import consensus
from looseknit.strategies import adpsgd, local
from looseknit.strategies.gossip.edge import Edge
from looseknit.strategies.neighbourhood import Neighbourhood

_ROUNDING = 2e-3


class Accounts:
    """What one worker gains from another, that one must lose. Only the lost take any away."""

    def __init__(self) -> None:
        self._gains: dict[tuple, torch.Tensor] = defaultdict(lambda: torch.zeros(()))
        self._settled: dict[tuple, list[torch.Tensor]] = defaultdict(list)
        self._given: dict[tuple, dict[int, tuple[torch.Tensor, float]]] = defaultdict(dict)
        self._means: list[tuple[tuple, list[tuple[int, ...]], torch.Tensor]] = []
        self._attempts: dict[Group, list[tuple[int, ...]]] = defaultdict(list)

    def complaints(self) -> Iterator[str]:
        for (barrier, _, ends), gains in self._settled.items():
            if len(gains) == 2 and (lack := (gains[0] + gains[1]).abs().max()) > _ROUNDING:
                yield f"By barrier {barrier}, swaps of ids {ends} changed the sum by {lack:.3g}."
        for key, attempts, mean in self._means:
            given = self._given[key]
            sums = ([sum(part) for part in zip(*(given[w] for w in each), strict=True)]
                    for each in attempts if given.keys() >= set(each))  # fmt: skip
            if not any((x / w - mean).abs().max() < _ROUNDING for x, w in sums):
                yield f"The average after barrier {key[0]} is not the mean of any of {attempts}."

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, name, wrapper in [
                (Group, "link", self._label),
                (Edge, "_land", self._note_gain),
                (adpsgd._Pair, "answer", self._note_gain),
                (adpsgd._Pair, "land_matched", self._note_gain),
                (Neighbourhood, "settle", self._note_settled),
                (collectives, "_summed", self._note_attempt),
                (consensus, "all_mean", self._note_mean),
                (local, "all_mean", self._note_mean),
            ]:
                stack.enter_context(mock.patch.object(owner, name, wrapper(getattr(owner, name))))
            yield

    def _label(self, link):
        def labelled(group, peer, name=""):
            made = link(group, peer, name)
            made.ends, made.weights = _ends(group, peer), group.runtime.weights
            return made

        return labelled

    def _note_gain(self, move):
        def noted(edge):
            link = edge.mailbox.link
            # A newcomer's first swaps move it alone: they complete the state that it was given.
            is_one_sided = isinstance(edge, Edge) and edge._landed < edge._first_mutual_swap
            if is_one_sided or not edge.mailbox.has_mail():
                return move(edge)
            before = link.weights.detach().clone()
            move(edge)
            self._gains[link.ends] = self._gains[link.ends] + (link.weights.detach() - before)

        return noted

    def _note_settled(self, settle):
        def noted(neighbourhood):
            settle(neighbourhood)
            group = neighbourhood._network
            peers = set(group.members) & set(group.membership.members) - {group.id}
            for peer in peers if group.is_member else ():
                key = *_moment(group), tuple(sorted((group.id, peer)))
                self._settled[key].append(self._gains[_ends(group, peer)])

        return noted

    def _note_attempt(self, summed):
        def noted(group, members, vectors):
            self._attempts[group].append(members)
            return summed(group, members, vectors)

        return noted

    def _note_mean(self, all_mean):
        def noted(group, fragments, read, write, w=1.0):
            key, attempts = _moment(group), []
            self._attempts[group], self._given[key][group.id] = attempts, (read(fragments[0]), w)

            def record(fragment, mean):
                self._means.append((key, list(attempts), mean.clone()))
                write(fragment, mean)

            all_mean(group, fragments, read, record, w)

        return noted


def _moment(group: Group) -> tuple[int, str]:
    return group.barriers, group.log.digests[group.version]


def _ends(group: Group, peer: int) -> tuple:
    born = max(group.id, peer, group.founders) - group.founders
    return group.log.digests[born], group.id, peer
