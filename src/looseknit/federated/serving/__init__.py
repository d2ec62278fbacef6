"""The server of a deployed federation."""
