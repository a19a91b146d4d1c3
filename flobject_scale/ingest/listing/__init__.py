"""Which files a command means, and which of them are new, changed or gone."""
