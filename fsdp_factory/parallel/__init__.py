"""Resolving a plan against a model, and applying it."""
