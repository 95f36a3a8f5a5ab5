"""Expert parallelism, through the contract of transformers' experts interface."""
