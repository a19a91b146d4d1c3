"""The store: its commit log, its catalogue, and its Parquet tables."""
