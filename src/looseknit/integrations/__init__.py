"""Gossip for the training loops of Lightning and Transformers. Each needs its own extra."""
