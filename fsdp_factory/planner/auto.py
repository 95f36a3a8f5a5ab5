"""`auto`: rank 0 plans for the ranks that are there, and all follow."""

import torch
import torch.distributed as dist

from fsdp_factory._base import log
from fsdp_factory._base.errors import PlanError
from fsdp_factory.cluster.host import available_memory
from fsdp_factory.cluster.probing import probe
from fsdp_factory.config.arguments import Arguments, AutoArguments
from fsdp_factory.config.auto import AutoLayout
from fsdp_factory.config.files import set_fields
from fsdp_factory.runtime.ranks import downloading, from_all_ranks, from_first_rank
from .api import plan_on
from .choice import SEARCHED
from .hardware import reported, with_own_host
from .result import Plan
from .trace import Untraceable


def choose_layout(args: Arguments, device: torch.device) -> AutoLayout:
    """Call it on all ranks. Arguments that leave nothing open, as stored ones do, are not planned again."""
    step, world = _checked(args.parallel.auto), dist.get_world_size()
    # One rank may have been given a default that another has left open.
    if from_first_rank(is_settled(args)):
        return settled(args, world)
    hardware = with_own_host(reported(probe()), min(from_all_ranks(available_memory())))
    chosen = None
    with downloading(device):  # which may take longer than the ranks' timeout
        if dist.get_rank() == 0:
            try:
                plan = plan_on(args, step, world, int(step.memory or hardware.memory or 0), hardware)
            except Untraceable as error:
                fix = "If the model does train on such rows, give the sizes yourself."
                raise PlanError(f"auto cannot plan this step. {error} {fix}") from error
            chosen = plan.best, explained(plan)
    parallel, reason = from_first_rank(chosen)
    log.info(reason)
    return settled(args._replace(parallel=parallel), world, reason)


def explained(plan: Plan) -> str:
    first = plan.layouts[0]
    return (
        f"auto chose {first.choice} for {plan.work}. A data rank takes {first.micro_batches} "
        f"micro-batch(es) of {first.micro_batch} row(s). {plan.reason}"
    )


def is_settled(args: Arguments) -> bool:
    given = set_fields(args.parallel)
    needed = {*SEARCHED} - ({"ep_fsdp_size"} if args.parallel.ep_size == 1 else set())
    step = given.get("auto", ())
    return needed <= given.keys() and "micro_batch" in step and "memory" not in step  # a cap is checked


def settled(args: Arguments, world: int, reason: str = "Every size and switch was given.") -> AutoLayout:
    parallel, step = args.parallel, _checked(args.parallel.auto)
    assert step.batch_size is not None
    assert step.micro_batch is not None
    other_ranks = "If this layout was made for other ranks, leave out its sizes and micro_batch."
    dense = parallel.pp_size * parallel.tp_size
    if world % (dense * (parallel.fsdp_size or 1)) or world % (dense * parallel.cp_size):
        raise PlanError(f"the sizes beside auto do not divide the {world} rank(s). {other_ranks}")
    dp_size = parallel.dp_size(world)
    count, left = divmod(step.batch_size, dp_size * step.micro_batch)
    if left or step.micro_batches not in (None, count):
        raise PlanError(
            f"auto's batch_size={step.batch_size} cannot be dealt to {dp_size} data rank(s) in micro-batches "
            f"of {step.micro_batch}. {other_ranks}"
        )
    return AutoLayout(step.micro_batch, count, reason, args)


def _checked(step: AutoArguments | None) -> AutoArguments:
    if step is None or step.seq_len is None or step.batch_size is None:
        raise PlanError(
            "auto needs seq_len, the tokens in the longest row, and batch_size, the rows in a step over all "
            "ranks, as in auto={'seq_len': 4096, 'batch_size': 64}."
        )
    return step
