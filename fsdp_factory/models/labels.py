"""transformers' convention for labels."""

IGNORE_INDEX = -100
"""Marks a token that is no target."""
