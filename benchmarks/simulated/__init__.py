"""Whole jobs in one process, on a virtual clock. The workers run `distribute` as it ships."""
