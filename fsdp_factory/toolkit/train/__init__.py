"""`fsdp-factory train`: from a run file to a trained model."""
