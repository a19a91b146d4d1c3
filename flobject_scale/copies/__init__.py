"""Copies: where a clip or a picture is from, and the stretches that sources share."""
