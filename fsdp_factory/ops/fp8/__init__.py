"""Matrix products in 8 bits, on one device. `parallel.low_precision` puts them into a model."""
