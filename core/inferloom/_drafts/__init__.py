"""The built-in drafters: prompt lookup, a draft model and a prediction head."""
