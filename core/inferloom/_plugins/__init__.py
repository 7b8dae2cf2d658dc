"""How plugins are found, and what they have registered."""
