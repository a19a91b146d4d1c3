"""A store at a glance, in one HTML file that needs nothing else."""
