"""Which examples a worker reads, and where it stands among them."""
