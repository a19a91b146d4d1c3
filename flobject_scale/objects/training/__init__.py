"""Training FLDA on a store's pairs, and fitting the segmentation head to its results."""
