"""Arguments, plans, sizes and module patterns. Nothing here imports torch."""
