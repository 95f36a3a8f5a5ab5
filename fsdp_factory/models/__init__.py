"""Building a model, and reading what its structure offers."""
