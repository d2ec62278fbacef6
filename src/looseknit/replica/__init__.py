"""The model, its optimizer and its buffers, read and written a fragment at a time."""

from looseknit.replica.replica import Replica
from looseknit.replica.weights import Weights

__all__ = ["Replica", "Weights"]
