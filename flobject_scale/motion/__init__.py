"""Predict how a still picture might move, from the flow of similar frames of video."""
