"""A task is a reader, a model, a loss and metrics."""
