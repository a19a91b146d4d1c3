"""Users' own columns: a function of a batch of stored frames, whose values the store keeps."""
