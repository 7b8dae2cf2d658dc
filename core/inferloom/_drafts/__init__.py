"""The drafters that the core has itself: prompt lookup and a draft model."""
