"""A model's files as lazy views."""
