"""Forecasting where agents go, from their tracks and their neighbours'."""
