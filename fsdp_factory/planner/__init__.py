"""Memory, traffic and time of a layout, from a model's config alone."""
