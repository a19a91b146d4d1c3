"""Worker pools. All of Ray is here, and it is loaded only when a pool is first used."""
