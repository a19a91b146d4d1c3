"""Importing labels, and carrying them over to other pictures."""
