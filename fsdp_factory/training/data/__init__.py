"""Loading and packing batches."""
