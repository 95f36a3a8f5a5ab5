"""Checks that users run on their own machines."""
