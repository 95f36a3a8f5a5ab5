"""The device of this rank and the process group that joins the ranks."""
