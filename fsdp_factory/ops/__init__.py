"""Fused ops. Each has a plain reference, an Ascend implementation, and the best that torch has elsewhere."""
