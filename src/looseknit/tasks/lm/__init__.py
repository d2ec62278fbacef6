"""Causal language models, from scratch or pretrained."""
