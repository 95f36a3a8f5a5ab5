"""The command line, notebooks, `train` and `verify`."""
