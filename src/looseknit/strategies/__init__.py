"""How workers keep their models together. Pass one of these, or its name, to `distribute`."""

from looseknit.strategies.adpsgd import ADPSGD
from looseknit.strategies.allreduce import AllReduce
from looseknit.strategies.gossip import Gossip
from looseknit.strategies.local import DiLoCo, Local
from looseknit.strategies.pushsum import DPSGD, OSGP, SGP

__all__ = ["ADPSGD", "DPSGD", "OSGP", "SGP", "AllReduce", "DiLoCo", "Gossip", "Local"]
