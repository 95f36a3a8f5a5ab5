"""The command line and notebooks, and what runs before a cluster is rented: `plan`, `verify`, `doctor`."""
