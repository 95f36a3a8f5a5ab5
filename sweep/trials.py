"""One model type in each mode."""

import tempfile
import traceback
import warnings
from pathlib import Path

from fsdp_factory import PlanError
from fsdp_factory.config.arguments import Arguments
from fsdp_factory.models.initialize import construct_on_meta
from fsdp_factory.toolkit.verify.api import undisturbed
from fsdp_factory.toolkit.verify.model_under_test import ModelUnderTest
from fsdp_factory.toolkit.verify.trial import Trial
from .replay import try_replay
from .starters import BATCHES, DRAFTERS, starter
from .traits import has_experts, mixes_by_attention_alone

RANKS = 2
MODES = {
    "fsdp": {},
    "tp": {"tp_size": RANKS},
    "cp": {"cp_size": RANKS, "recompute": True},
    "ep": {"ep_size": RANKS},
    "pp": {"pp_size": RANKS},
}
REPLAY = "replay"
"""Router replay, for causal models with experts."""
PREFIXES = "prefixes"
"""Shared prefixes, for causal models."""
EVERY_MODE = (*MODES, REPLAY, PREFIXES)
OTHER_CP_TYPES = ("ring", "kvallgather")
"""With these, only the packed step is run."""


def try_type(pool, model_type, modes=EVERY_MODE):
    """A record of each mode's outcome, or of why plain transformers cannot train the type."""
    if model_type in DRAFTERS:
        return {"unrunnable": "it drafts from another model's keys and values, and has no loss"}
    with undisturbed(), warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as name:
        folder, make_batch = Path(name), BATCHES.get(model_type)
        try:
            real = construct_on_meta(*starter(model_type))
            args = Arguments.parse(model_type).model
            subject = ModelUnderTest.shrunk(args, real, (RANKS, RANKS), make_batch, folder / "model")
        except (PlanError, ImportError) as error:
            cause = error.__cause__ or error
            return {"unrunnable": f"{type(cause).__name__}: {' '.join(str(cause).split())}"}
        model = subject.skeleton
        outcomes = {}
        for mode in modes:
            if mode in ("ep", REPLAY) and not has_experts(model):
                continue
            try:
                if mode in MODES:
                    outcomes[mode] = _try_mode(Trial(pool, subject, folder, make_batch), subject, MODES[mode])
                elif mode == REPLAY and "+" not in model_type:
                    outcomes[mode] = try_replay(pool, type(model), folder / "model")
                elif "+" not in model_type:
                    trial = Trial(pool, subject, folder, make_batch)
                    outcomes[mode] = _try_mode(trial, subject, {}, "shared", share_prefixes=True)
                    if make_batch and outcomes[mode]["status"] == "parity":  # its own batches share nothing
                        del outcomes[mode]
            except Exception:  # one type must not end the sweep
                outcomes[mode] = {"status": "crashed", "cause": traceback.format_exc()}
        for kind in OTHER_CP_TYPES if outcomes.get("cp", {}).get("packs") else ():
            parallel = MODES["cp"] | {"cp_type": kind}
            outcomes[kind] = _try_mode(Trial(pool, subject, folder, make_batch), subject, parallel, "packed")
        return {"attention_only": mixes_by_attention_alone(model), "modes": outcomes}


def _try_mode(trial, subject, parallel, only="", **optimization):
    ranks_per_batch = parallel.get("tp_size", 1) * parallel.get("cp_size", 1) * parallel.get("pp_size", 1)
    layout = {"dp": RANKS // ranks_per_batch}
    try:
        result = trial.run(Arguments.parse(subject.args, parallel, optimization), layout, None, only)
    except PlanError as error:
        return {"status": "refused", "cause": str(error)}
    return {
        "status": result.status,
        "cause": f"{result.module or ''} {result.cause}".strip(),
        "error": max((check.error for check in result.checks), default=0.0),
        "packs": any(check.name.startswith("packed") for check in result.checks),
        "notes": result.notes[1:],
        "by_kv_cache": any("cp_type does not apply" in note for note in result.notes),
    }
