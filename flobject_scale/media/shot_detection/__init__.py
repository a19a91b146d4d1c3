"""Cuts and gradual transitions, from thumbnails of every frame."""
