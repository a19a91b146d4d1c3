"""From sources to frames: listing, identifying, extracting and estimating."""
