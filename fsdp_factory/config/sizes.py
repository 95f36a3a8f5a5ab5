"""How the ranks of a job divide into TP or EP groups, FSDP groups and replicas."""

from dataclasses import dataclass

from fsdp_factory._base.errors import PlanError, Problems
from .plans import ParallelEngineConfig


@dataclass(frozen=True)
class Grid:
    """The ranks of one stage as (replicas, shards, degree), the last axis fastest.

    TP or EP first splits a weight among `degree` ranks. FSDP then shards each of their shards again.
    """

    replicas: int
    shards: int
    degree: int = 1

    @property
    def world(self) -> int:
        return self.replicas * self.shards * self.degree

    def coordinates(self, rank: int) -> tuple[int, int, int]:
        rank %= self.world
        return rank // (self.shards * self.degree), rank // self.degree % self.shards, rank % self.degree

    def unsharded(self) -> "Grid":
        return Grid(self.replicas * self.shards, 1, self.degree)


@dataclass(frozen=True)
class Sizes:
    dense: Grid
    experts: Grid | None = None
    """None without expert parallelism, where experts are stored as all other weights are."""
    cp: int = 1
    """Batches see the ranks as (dp, cp, tp), however weights are stored."""
    pp: int = 1
    """How many grids there are, each with other layers."""

    @property
    def world(self) -> int:
        return self.pp * self.dense.world

    @property
    def data_axes(self) -> dict[str, int]:
        return {"pp": self.pp, "dp": self.dp, "cp": self.cp, "tp": self.tp}

    @property
    def tp(self) -> int:
        return self.dense.degree

    @property
    def ranks_per_batch(self) -> int:
        return self.pp * self.cp * self.tp

    @property
    def dp(self) -> int:
        """The number of distinct batches."""
        return self.world // self.ranks_per_batch


def resolve_sizes(world: int, plan: ParallelEngineConfig) -> Sizes:
    """Fills in the sizes left open so that they cover the world."""
    problems, stages = Problems(), ("pp_size", plan.pipeline_parallel_size)
    _grid(world, stages, ("", 1), ("", None), ("", None))
    with problems.collect():
        dense = _grid(
            world,
            stages,
            degree=("tp_size", plan.tensor_parallel_size),
            shards=("fsdp_size", plan.fully_shard_parallel_size),
            replicas=("data_parallel_size", plan.data_parallel_size),
        )
    with problems.collect():
        experts = expert_grid(world, plan)
    with problems.collect():
        tp, cp = ("tp_size", plan.tensor_parallel_size), ("cp_size", plan.context_parallel_size)
        _grid(world, stages, degree=tp, shards=cp, replicas=("dp_size", None))
    problems.raise_if_any()
    return Sizes(dense, experts, plan.context_parallel_size, plan.pipeline_parallel_size)


def expert_grid(world: int, plan: ParallelEngineConfig) -> Grid | None:
    if plan.expert_parallel_size == 1:
        return None
    return _grid(
        world,
        ("pp_size", plan.pipeline_parallel_size),
        degree=("ep_size", plan.expert_parallel_size),
        shards=("ep_fsdp_size", plan.expert_fully_shard_parallel_size),
        replicas=("expert_data_parallel_size", plan.expert_data_parallel_size),
    )


def divisors(number: int, most: int | None = None) -> list[int]:
    return [n for n in range(1, min(number, most or number) + 1) if number % n == 0]


def listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))


def _grid(
    world: int,
    stages: tuple[str, int],
    degree: tuple[str, int],
    shards: tuple[str, int | None],
    replicas: tuple[str, int | None],
) -> Grid:
    left, full, taken = world, f"the world size, {world}", []
    for field, size in (stages, degree, shards, replicas):
        if size is not None and left % size:
            raise PlanError(
                f"{field}={size} does not divide {full}. Sizes that do: {listed(divisors(left))}."
            )
        if size is not None and size > 1:
            left //= size
            taken.append(f"{field}={size}")
            full = f"{left}, which is what {' x '.join(taken)} leaves of the world size, {world}"
    if shards[1] is None:
        return Grid(replicas[1] or 1, left, degree[1])
    if replicas[1] is not None and left > 1:
        raise PlanError(
            f"{replicas[0]}={replicas[1]} leaves some of the {world} ranks unused. "
            f"Use {replicas[0]}={replicas[1] * left}, or leave it out."
        )
    return Grid(left * (replicas[1] or 1), shards[1], degree[1])
