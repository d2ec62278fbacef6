"""Gossip for the training loops of Lightning, Transformers and TRL. Each needs its own extra."""
