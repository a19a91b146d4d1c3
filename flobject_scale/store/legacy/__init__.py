"""Reading and upgrading older formats of the store."""
