"""One file a way to minimise the loss."""
