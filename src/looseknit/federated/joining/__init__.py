"""A client of a deployed federation."""
