"""What a cluster is and how fast it is. Only `probing` and `measuring` import torch."""
