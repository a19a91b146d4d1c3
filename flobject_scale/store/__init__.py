"""The store: paths on disk and S3, the commit log, and the Parquet tables."""
