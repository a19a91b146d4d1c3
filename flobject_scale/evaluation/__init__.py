"""The papers' protocols, on a user's own data. None of them starts Ray."""
