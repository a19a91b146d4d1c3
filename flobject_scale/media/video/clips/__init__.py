"""Cutting spans of a video into MP4 files. `cutting.py` has the steps."""
