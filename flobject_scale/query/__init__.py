"""Questions to a store. None of them starts Ray or writes."""
