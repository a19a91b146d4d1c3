"""Copies: where a clip or a picture is from, and the footage that sources share."""
