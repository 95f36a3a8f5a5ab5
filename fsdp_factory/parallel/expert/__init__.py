"""Expert parallelism, through transformers' experts interface or, for a bank, its own forward."""
