"""Files on disk and in S3, and the names and patterns that users give them."""
