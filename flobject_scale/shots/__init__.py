"""Whole shots: their table, their filters, and the columns and expressions of `--where`."""
