"""Where a job's founders exchange values while their library sets itself up."""

import itertools
from typing import Any

from looseknit.cluster.control.rendezvous import Rendezvous
from looseknit.cluster.environment import find_environment
from looseknit.cluster.limits import Limits


class SetupExchange:
    """A worker that joins or returns later is given the answers that the founders got."""

    def __init__(self, limits: Limits) -> None:
        self._environment, self._exchanges = find_environment(), itertools.count()
        try:
            self._rendezvous = Rendezvous(self._environment, limits)
        except BaseException:
            self.close()
            raise
        self.rank, self.founders = self._environment.rank, self._rendezvous.founders

    def gather(self, value: Any) -> list[Any]:
        """The JSON values of those who came, by rank."""
        return list(self._rendezvous.gather(f"exchange{next(self._exchanges)}", value).values())

    def close(self) -> None:
        self._environment.close()
