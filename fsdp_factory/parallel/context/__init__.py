"""Context parallelism (CP) and packing, which are one mechanism.

A batch's rows are flattened into one varlen sequence, and each CP rank runs the model's backbone on its shard
of the tokens. The dry run has shown which layers look from one token to another. Attention is ours, and knows
where each token came from. Layers that mix tokens in other ways are served by `scans.py`, or failing that by
`mixers.py`. Packing alone is the case of a CP group of one. Rows of one document may go by KV-cache CP
instead, which `kv_cache.py` describes. With `share_prefixes`, tokens that repeat an earlier document's are in
no rank's shard: see `prefixes.py`.
"""
