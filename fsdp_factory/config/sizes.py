"""How the ranks of a job divide into shards and replicas."""

from dataclasses import dataclass

from ..errors import PlanError


@dataclass(frozen=True)
class Sizes:
    """Storage is (replicas, fsdp), the last axis fastest."""

    replicas: int
    fsdp: int

    @property
    def world(self) -> int:
        return self.replicas * self.fsdp

    @property
    def dp(self) -> int:
        """The number of distinct batches."""
        return self.world


def resolve_sizes(world: int, fsdp: int | None = None, replicas: int | None = None) -> Sizes:
    """Fills in the sizes left open so that they cover the world."""
    for field, size in (("fsdp_size", fsdp), ("data_parallel_size", replicas)):
        if size is not None and world % size:
            divisors = ", ".join(str(n) for n in range(1, world + 1) if world % n == 0)
            raise PlanError(
                f"{field}={size} does not divide the world size, {world}. Sizes that do: {divisors}. "
                f"Or start a multiple of {size} ranks, as in `torchrun --nproc-per-node {size}`."
            )
    fsdp = fsdp or world // (replicas or 1)
    if replicas not in (None, world // fsdp):
        raise PlanError(
            f"data_parallel_size={replicas} replicas of fully_shard_parallel_size={fsdp} shards do not make "
            f"the world size, {world}. Use data_parallel_size={world // fsdp}, or leave it out."
        )
    return Sizes(replicas=world // fsdp, fsdp=fsdp)
