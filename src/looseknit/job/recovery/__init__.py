"""Saving a worker's state, and going on from a checkpoint or from another worker."""
