"""Results as ordinary files: clips, lists, pictures and data sets."""
