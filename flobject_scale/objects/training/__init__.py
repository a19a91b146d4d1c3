"""Training FLDA on a store's pairs, and the head that it teaches."""
