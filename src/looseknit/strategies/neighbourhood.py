"""A worker's links, rewired as the members change."""

from collections.abc import Callable, Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar

from looseknit.cluster.link import Link, Network
from looseknit.cluster.membership import View

Role = TypeVar("Role", bound=Hashable)
Edge = TypeVar("Edge")


class Opening(NamedTuple):
    link: Link
    founding: bool
    """Both ends hold the same weights."""
    senior: bool
    """True at one end: the one that is not a newcomer, if either is."""
    with_newcomer: bool


class Neighbourhood(Generic[Role, Edge]):
    """Both ends of a link pass through the same views, so they open and close it unasked."""

    def __init__(
        self,
        network: Network,
        plan: Callable[[View], Mapping[int, Role]],
        capacity: int,
        open_edge: Callable[[Opening, Role], Edge],
    ) -> None:
        """`plan` gives the workers that a member links to. A new role means a new link."""
        self._network, self._plan, self._capacity, self._open = network, plan, capacity, open_edge
        self._id = network.id
        self._edges: dict[tuple[int, Role], tuple[Link, Edge]] = {}
        self._seen = sum(view.version <= network.version for view in network.views)
        self._rewire(network.views[self._seen - 1], founding=network.id < network.size)

    def edges(self) -> list[Edge]:
        """Those that are up."""
        return [edge for link, edge in self._edges.values() if not link.fault]

    def follow(self, version: float = float("inf")) -> None:
        """Catch up with the views as far as `version`."""
        views = self._network.views
        while self._seen < len(views) and views[self._seen].version <= version:
            self._rewire(views[self._seen], founding=False)
            self._seen += 1

    def _rewire(self, view: View, founding: bool) -> None:
        wanted = list(self._plan(view).items()) if self._id in view.workers else []
        for key in self._edges.keys() - wanted:
            self._edges.pop(key)[0].cut("is a neighbour no more")
        for peer, role in wanted:
            if (peer, role) not in self._edges:
                link = self._network.link(peer, self._capacity, name=str(view.version))
                with_newcomer = view.newcomer in (self._id, peer)
                senior = peer == view.newcomer if with_newcomer else self._id < peer
                opening = Opening(link, founding, senior, with_newcomer)
                self._edges[peer, role] = link, self._open(opening, role)
