"""The run folder, without torch."""
