"""FSDP2 on the model's units, and the parameters as optimizers, checkpoints and users see them.

- A *full* tensor is the one that a single process has.
- An *unsharded* one is what FSDP all-gathers for a pass: under TP or EP, still this rank's part of the full.
- A *shard* is what a rank stores. Its *chunks* are the boxes of the full tensor that it holds.
- A *unit* is a module whose parameters are all-gathered, and their gradients reduce-scattered, as one.
"""
