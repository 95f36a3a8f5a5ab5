"""What a cluster is and how fast it is. Only `probing` imports torch."""
