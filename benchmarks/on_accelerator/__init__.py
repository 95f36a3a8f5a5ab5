"""What `accelerator.py` runs on the ranks."""
