"""Which source a file is, going by its content."""
