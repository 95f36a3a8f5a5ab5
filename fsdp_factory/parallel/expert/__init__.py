"""Expert parallelism (EP), through transformers' experts interface or a custom experts module's forward."""
