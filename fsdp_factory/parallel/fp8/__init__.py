"""Which layers compute in FP8, and gathering their weights so."""
