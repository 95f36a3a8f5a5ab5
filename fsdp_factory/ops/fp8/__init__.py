"""FP8 matmuls on one device. `parallel.fp8` puts them into a model."""
