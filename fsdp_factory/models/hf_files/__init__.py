"""Hugging Face weight files, in and out."""
