"""DINOv2. All of torch is here, and only learned features load it."""
