"""Files on disk and in buckets, and the names and patterns that users give them."""
