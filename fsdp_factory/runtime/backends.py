"""The types of device that the package serves. It needs no torch, for the sake of a notebook's kernel."""

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
