"""Decoding: from the bytes of a video or an image to upright pictures, shots and flow."""
