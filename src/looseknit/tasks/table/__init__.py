"""Predicting one column of a table, a class or a number, from its others."""
