"""An index of vectors: its blocks and short codes, how it is built, and the nearest rows."""
