"""A worker's links, rewired as the members change."""

from collections.abc import Callable, Hashable, Mapping
from typing import Generic, NamedTuple, Protocol, TypeVar

from looseknit.cluster.control.membership import MemberView
from looseknit.cluster.transport.link import Link, Network
from looseknit.strategies.mailbox import Mailbox, flush


class SwappingEdge(Protocol):
    @property
    def mailbox(self) -> Mailbox: ...

    def land_matched(self) -> None:
        """Complete each swap to which both ends have sent their part. It sends nothing."""

    def settle(self) -> None:
        """The same, once the mailbox holds all that was sent. Any other swap is withdrawn."""


Role = TypeVar("Role", bound=Hashable)
AnyEdge = TypeVar("AnyEdge", bound=SwappingEdge)


class Opening(NamedTuple):
    link: Link
    founding: bool
    """Both ends hold the same weights."""
    senior: bool
    """True at one end: the one that is not a newcomer, if either is."""
    with_newcomer: bool


class Neighbourhood(Generic[Role, AnyEdge]):
    """Both ends of a link pass through the same views, so they open and close it unasked.

    They do so at different times, so an edge that is to close first completes its swaps.
    """

    def __init__(
        self,
        network: Network,
        plan: Callable[[MemberView], Mapping[int, Role]],
        open_edge: Callable[[Opening, Role], AnyEdge],
        name: str,
        founding: bool,
    ) -> None:
        """`plan` gives the workers that a member links to. A new role means a new link.

        `name` is for what the links carry. If `founding`, all members begin now, alike.
        """
        self._name = name
        self._network, self._plan, self._open, self._id = network, plan, open_edge, network.id
        self._edges: dict[tuple[int, Role], AnyEdge] = {}
        self._closing: list[AnyEdge] = []
        self._seen = sum(view.version <= network.version for view in network.views)
        self._rewire(network.views[self._seen - 1], founding)

    def edges(self) -> list[AnyEdge]:
        """Those that are up, and are to stay."""
        return [edge for edge in self._edges.values() if not edge.mailbox.link.fault]

    def follow(self, version: float = float("inf")) -> None:
        """Catch up with the views as far as `version`."""
        views = self._network.views
        while self._seen < len(views) and views[self._seen].version <= version:
            self._rewire(views[self._seen], founding=False)
            self._seen += 1

    def land_matched(self) -> None:
        for edge in self.edges():
            edge.land_matched()
        for edge in [edge for edge in self._closing if edge.mailbox.has_all()]:
            edge.settle()
            edge.mailbox.link.close()
        self._forget_closed()

    def settle(self) -> None:
        """At a barrier. Afterwards nothing is in flight between any two members."""
        self.follow(self._network.version)
        edges = [*self.edges(), *self._closing]
        flush([edge.mailbox for edge in edges])
        for edge in edges:
            edge.settle()
        for edge in self._closing:
            edge.mailbox.link.close()
        self._forget_closed()

    def close(self) -> None:
        """Once it has settled."""
        for edge in self._edges.values():
            edge.mailbox.link.close()

    def _forget_closed(self) -> None:
        for edge in self._closing:
            if edge.mailbox.link.fault:
                edge.mailbox.link.close()
        self._closing = [edge for edge in self._closing if not edge.mailbox.link.fault]

    def _rewire(self, view: MemberView, founding: bool) -> None:
        wanted = list(self._plan(view).items()) if self._id in view.workers else []
        for key in [key for key in self._edges if key not in wanted]:
            self._closing.append(edge := self._edges.pop(key))
            edge.mailbox.mark_end()
            if not {self._id, key[0]} <= set(view.workers):
                edge.mailbox.link.close()
        self._forget_closed()
        for peer, role in wanted:
            if (peer, role) not in self._edges:
                link = self._network.link(peer, name=f"{self._name} {view.version}")
                with_newcomer = not founding and view.newcomer in (self._id, peer)
                senior = peer == view.newcomer if with_newcomer else self._id < peer
                opening = Opening(link, founding, senior, with_newcomer)
                self._edges[peer, role] = self._open(opening, role)
