"""Looking after a store: opening it for work, status, removal, compaction and repair."""
