"""The passes that shard a model, and the engine that they leave on it."""
