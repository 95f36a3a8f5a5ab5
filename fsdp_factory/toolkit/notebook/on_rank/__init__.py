"""What runs in a notebook's ranks."""
