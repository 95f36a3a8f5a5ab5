"""Context parallelism and packing, which are one mechanism.

A batch's rows are laid end to end as one stream of tokens, and each peer runs the model's backbone on its
share of them. A rehearsal has shown that only attention looks from one token to another. Attention is ours,
and it knows where each token came from. Packing alone is the case of a single peer.

A model that fails that rehearsal may still pass the one for a relay, which `relay.py` describes.
"""
