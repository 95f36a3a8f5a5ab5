"""Losses, steps, clipping and data."""
