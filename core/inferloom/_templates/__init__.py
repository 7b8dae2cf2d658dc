"""Runs an untrusted Jinja template within limits, and tracks which text is its own."""
