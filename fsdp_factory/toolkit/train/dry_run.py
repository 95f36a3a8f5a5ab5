"""`--dry-run`: what a run would train on, and whether it would fit. It needs no device and no weights."""

import datetime
import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import datasets

from fsdp_factory._base import log
from fsdp_factory._base.errors import PlanError
from fsdp_factory.cluster.host import available_memory
from fsdp_factory.config.run import RunArguments
from fsdp_factory.models.inputs import IGNORE_INDEX
from fsdp_factory.planner.api import plan as plan_layouts
from fsdp_factory.planner.auto import explained
from fsdp_factory.planner.choice import SEARCHED
from fsdp_factory.planner.result import Plan
from fsdp_factory.planner.trace import Untraceable
from fsdp_factory.runtime.device import device_type
from fsdp_factory.training.checkpoint.store import candidates
from .api import check_beforehand, settings_of, weights_of
from .data import RunData, load_data
from .folder import RunFolder
from .layout import for_the_planner, with_layout
from .schedule import StepPlan
from .setup import Setup, set_up

_SHOWN_CHARACTERS = 1000


def dry_run(run: RunArguments, world_size: int, device: str | None, memory: str | None) -> None:
    check_beforehand(run, world_size)
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    data = load_data(setup := set_up(run, datetime.date.today()))
    if (
        memory is None
        and not (run.parallel.auto and run.parallel.auto.memory)
        and (device or device_type()).lower() == "cpu"
    ):
        memory = str(available_memory() // world_size)
    ask = functools.partial(plan_layouts, world_size=world_size, memory=memory, device=device)
    if run.parallel.auto:
        found = ask(*for_the_planner(setup.arguments, data.longest))
        setup = replace(setup, arguments=with_layout(setup.arguments, found.best))
        print(explained(found), end="\n\n")
    plan = StepPlan.of(setup.arguments.training, setup.arguments.parallel.dp_size(world_size), data.train)
    print("The first row. What counts in the loss is marked with +.\n")
    print("\n".join(_first_row(setup, data)), end="\n\n")
    print("\n".join(log.printable(str(note)) for note in (*data.notes, plan)))
    sys.stdout.flush()
    if not run.parallel.auto:
        _verdict(setup, data, plan, world_size, ask)
    start = RunFolder(run).start(settings_of(setup, data, plan) | weights_of(setup))
    begins = f"resume from {candidates(start)[0].folder}" if isinstance(start, Path) else "start anew"
    print(f"It would {begins}." if start else "This run is finished.")


def _first_row(setup: Setup, data: RunData) -> list[str]:
    tokenizer = setup.collator.tokenizer
    row = next(iter(data.train))
    if "prompt_ids" in row:
        parts = [
            ("  prompt  ", row["prompt_ids"]),
            ("+ chosen  ", row["chosen_ids"]),
            ("+ rejected", row["rejected_ids"]),
        ]
    else:
        batch = data.collate([row])
        tokens, labels = batch["input_ids"][0].tolist(), batch["labels"][0].tolist()
        runs = groupby(zip(tokens, labels, strict=True), lambda pair: pair[1] != IGNORE_INDEX)
        parts = [("+" if counts else " ", [token for token, _ in own]) for counts, own in runs]
    return [f"{mark} {len(own):5,} tokens | {_abridged(tokenizer.decode(own))}" for mark, own in parts]


def _abridged(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return log.printable(text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}")


def _verdict(setup: Setup, data: RunData, plan: StepPlan, world_size: int, ask: Callable[..., Plan]) -> None:
    """Of this very layout: the planner would search the sizes that are not given."""
    model, parallel, optimization = for_the_planner(setup.arguments, data.longest)
    fixed = {name: getattr(parallel, name) for name in {*SEARCHED, *parallel.model_fields_set}}
    ranks = world_size // parallel.pp_size
    fixed["fsdp_size"] = parallel.fsdp_size or max(ranks // parallel.tp_size, 1)
    if parallel.ep_size > 1:
        fixed["ep_fsdp_size"] = parallel.ep_fsdp_size or max(ranks // parallel.ep_size, 1)
    try:
        found = ask(
            model, fixed, optimization, batch_size=plan.batching.rows, micro_batch=plan.batching.micro_batch
        )
    except Untraceable as error:
        print(f"The planner has no verdict: {error}")
        return
    own = found.layouts[0]
    peak = (
        f"With rows of {data.longest:,} tokens, each of {world_size} {found.hardware.name} rank(s) peaks at "
        f"{own.peak_bytes / 2**30:,.2f} of {found.memory / 2**30:,.2f} GiB"
    )
    if not own.fits:
        raise PlanError(
            f"it does not fit. {peak}. With --parallel.auto, the planner fills in the sizes that are not "
            "given."
        )
    print(f"The planner's verdict: it fits. {peak}.")
