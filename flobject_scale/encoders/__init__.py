"""From pictures to vectors and words."""
