"""The batch work. A stage is a plain function that sees what the store lacks, and has a pool of workers make it."""
