"""FLDA on a store's pairs, and the analyzer that it gives."""
