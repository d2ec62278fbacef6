"""Optimizers and schedules."""

from looseknit.optim.momentum_rmsprop import MomentumRMSprop

__all__ = ["MomentumRMSprop"]
