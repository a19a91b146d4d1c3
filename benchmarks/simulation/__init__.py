"""The real driver, pool and store, run against simulated workers. `benchmarks.cluster` reports the results."""
