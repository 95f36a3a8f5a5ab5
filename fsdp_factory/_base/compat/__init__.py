"""Every private name of another package that we touch. `tests/compat` pins each one."""
