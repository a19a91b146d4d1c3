"""SIFT Flow, on dense SIFT and on tokens: aligning two pictures, scoring a neighbour, and carrying labels over."""
