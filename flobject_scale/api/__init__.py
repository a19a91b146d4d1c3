"""The Python face: the `Store`, and the calls that need none."""
