"""Tensor and sequence parallelism on unchanged models.

A plan is found and proved on a `ProxyModel`, a copy of the model that runs at full size without its weights:
`regions` reads which outputs each rank needs, `rehearsal` replays the model as each rank would run it, and
`resolve` keeps what passed. `apply` then does to the model what the rehearsal did to the shadow.
"""
