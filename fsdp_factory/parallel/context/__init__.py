"""Context parallelism (CP) and packing, which are one mechanism.

A batch's rows are flattened into one varlen sequence, and each CP rank runs the model's backbone on its shard
of the tokens. The dry run has shown that only attention looks from one token to another. Attention is ours,
and knows where each token came from. Packing alone is the case of a CP group of one. A model that fails that
check may still pass the one for KV-cache CP, which `kv_cache.py` describes.
"""
