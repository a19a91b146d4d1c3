"""The stretches that sources share, and which of several whole copies to keep."""
