"""Which layers compute in 8 bits, and gathering their weights so."""
