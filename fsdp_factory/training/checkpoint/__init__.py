"""Checkpoints that resume a run on any layout. docs/checkpoints.md has the format."""
