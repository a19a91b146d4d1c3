"""What each stage will cost, before there is a store. Nothing is written.

1. `trial` extracts a sample of the inputs, and `workload` counts what later stages would take of its frames.
2. `costs` times each stage on a few of those frames, and `requests` derives its requests to a bucket.
3. `estimate` adds the stages up.
"""
