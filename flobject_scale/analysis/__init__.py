"""What is said about one picture: the same code for stored frames, queries and evaluations."""
