"""Optimizers whose update is that of one process, whatever the layout."""
