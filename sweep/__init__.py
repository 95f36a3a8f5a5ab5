"""`verify` over every model type of transformers that has a causal language model."""
