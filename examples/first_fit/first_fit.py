"""A C++ op that is compiled on first use: it sorts documents into rows, for packing.

python examples/first_fit/first_fit.py
"""

import torch

from fsdp_factory import OpBuilder


class FirstFitBuilder(OpBuilder):
    def __init__(self) -> None:
        super().__init__("first_fit")
        self.register_op_proto("first_fit(Tensor lengths, int capacity) -> Tensor")

    def sources(self) -> list[str]:
        return ["first_fit.cpp"]


if __name__ == "__main__":
    rows = FirstFitBuilder().load().first_fit(torch.tensor([5, 7, 3, 2, 8, 1]), 8)
    print(f"rows {rows.tolist()}")
