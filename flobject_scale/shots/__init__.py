"""Whole shots: their table, their filters, and shots as lists, clips and training samples."""
