"""Every private name of torch and transformers that we touch. `tests/compat` pins each one."""
