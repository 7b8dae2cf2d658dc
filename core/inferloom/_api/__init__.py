"""What a caller holds: `load`, the model and its streams."""
