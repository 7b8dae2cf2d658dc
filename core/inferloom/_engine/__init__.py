"""One scheduler and one thread for every job of a model."""
