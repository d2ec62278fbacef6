"""A member's way to a hub. Imports no torch."""
