"""What an architecture says about a model, and how that becomes a backend's plan."""
