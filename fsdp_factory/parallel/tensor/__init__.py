"""Tensor parallelism (TP) and sequence parallelism (SP) on unchanged models.

A plan is found and proved in the dry run: `regions` reads which outputs each TP rank needs, `check` runs the
proxy as each rank would, and `resolve` keeps what passed. `apply` then does the same to the model.
"""
