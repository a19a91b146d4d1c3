"""Motion for still pictures, and stored pairs as files."""
