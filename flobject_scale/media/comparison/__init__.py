"""Two files of the same footage side by side, at full size. This measures them, and `copies.losses` judges."""
