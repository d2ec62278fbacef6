"""Parsed rows between epochs: in memory, or on disk if there are too many."""
