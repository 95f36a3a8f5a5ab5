"""Measuring a run from within: its pace, its arithmetic, and traces of its steps."""
