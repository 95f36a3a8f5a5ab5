"""Computations that each device does in its own way, beside a reference in plain torch."""
