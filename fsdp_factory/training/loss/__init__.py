"""The loss of the global batch, and the chunked cross-entropy that holds no full logits."""
