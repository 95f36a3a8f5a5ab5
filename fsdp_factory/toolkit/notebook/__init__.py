"""Ranks that live across a notebook's cells. The kernel's side imports no torch; `on_rank` is the other."""
