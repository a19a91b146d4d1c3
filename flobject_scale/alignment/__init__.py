"""What is done with SIFT Flow: aligning two pictures, scoring a neighbour, and carrying its labels over."""
