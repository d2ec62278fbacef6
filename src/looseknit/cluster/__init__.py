"""Launching workers, and how they find and reach each other."""
