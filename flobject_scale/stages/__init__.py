"""The runner of batch stages, the tables that they derive from frames, and the context of a run."""
