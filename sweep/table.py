"""From the sweep's records to the manual's page."""

import re
from collections import Counter

import torch
import transformers

from fsdp_factory._base.writing import write_whole
from .trials import MODES, OTHER_CP_TYPES, PREFIXES, RANKS, REPLAY

_REASONS = {
    r"attention heads": "its head counts do not divide by 2",
    r"none can be": "it has no linear layers that can be split",
    r"replaces some of its modules": "it replaces modules as it runs",
    r"reads no text": "it reads no text",
    r"no experts with stacked": "its experts are separate modules",
    r"backbone returns a tensor": "its backbone pools the tokens",
    r"could not be traced": "it cannot be traced without weights",
    r"encoder-decoder": "it is an encoder-decoder model",
    r"position_embeddings \(Embedding\)": "its positions do not start at 0",
    r"\((\w+)\) (mixes|does not leave)": "`{0}` mixes tokens in its own way",
    r"no topk call decides": "its router does not choose with `topk`",
    r"more than once for each": "its layers run in a loop",
    r"it is not causal": "it is not causal",
    r"no two blocks between": "its blocks cannot be cut apart",
    r"no backbone apart": "it has no backbone apart from its head",
}
_VERSIONS = f"transformers {transformers.__version__} and torch {torch.__version__.partition('+')[0]}"
_HEAD = f"""\
# Supported models

`./dev sweep` writes this page. It runs [`verify`](verify.md) on {RANKS} CPU ranks, with {_VERSIONS},
for every type that has a causal language model and for some with other heads. Each starts from its default
config, completed in `sweep/starters.py`, and is shrunk. CP runs with `recompute`. A checkpoint may switch on
what its type's default does not, so verify the one that you train.

Each type is tried under FSDP, TP, CP and PP, on packed rows with each `cp_type`, and if it has experts under
EP. Causal ones are also tried with [shared prefixes](post-training.md#shared-prefixes) and
[router replay](post-training.md#router-replay). A refusal is a `PlanError` that says why.
"KV cache" is [context parallelism through the cache](long-context.md#models-with-their-own-attention).
"""


def faults(records):
    """Anything but parity or a refusal, and a refusal of FSDP or of a causal model's EP."""
    return [
        f"{name}, {mode}: {outcome['status']}. {outcome['cause']}"
        for name, record in records.items()
        for mode, outcome in record.get("modes", {}).items()
        if outcome["status"] != "parity" and (outcome["status"] != "refused" or mode in _needed(name))
    ]


def _needed(name):
    return ("fsdp",) if "+" in name else ("fsdp", "ep")


def write_table(records, path):
    ran = {name: record for name, record in records.items() if "modes" in record}
    causal = {name: record for name, record in ran.items() if "+" not in name}
    others = {name: record for name, record in ran.items() if name not in causal}
    unrun = [
        f"- `{name}`: {_shortened(record['unrunnable'])}"
        for name, record in records.items()
        if name not in ran
    ]
    sections = [_HEAD, _totals(causal), "## Causal language models\n", _listed(causal)]
    sections += ["## Other heads\n", _listed(others)]
    sections += [
        "## Not run\n",
        "Plain transformers could not train these in the project's environment.\n",
        "\n".join(unrun),
    ]
    write_whole(path, "\n".join(sections) + "\n")


def remarks_on(record):
    """What was refused, and why."""
    outcomes = record["modes"]
    reasons = {}
    for mode, outcome in outcomes.items():
        if outcome["status"] == "refused":
            reasons.setdefault(_reason(outcome["cause"]), []).append(
                mode.upper() if mode in MODES else mode.title()
            )
    if (refusal := _refusal_to_pack(outcomes["fsdp"])) and "CP" not in reasons.get(_reason(refusal), ()):
        reasons.setdefault(_reason(refusal), []).append("Packing")
    remarks = [f"{', '.join(modes)}: {reason}" for reason, modes in reasons.items()]
    notes = " ".join(note for outcome in outcomes.values() for note in outcome.get("notes", ()))
    remarks += ["a layer runs whole documents"] * ("does not divide the work" in notes)
    remarks += ["without images"] * ("Text only" in notes) + ["in eval mode"] * ("In eval mode" in notes)
    remarks += ["CP by KV cache"] * bool(outcomes["cp"].get("by_kv_cache"))
    wrong = (
        f"**{mode}: {own['status']}**"
        for mode, own in outcomes.items()
        if own["status"] not in ("parity", "refused")
    )
    return "; ".join([*remarks, *wrong]) or "none"


def label(name):
    model_type, _, task = name.partition("+")
    return f"`{model_type}` {task}".strip()


def _totals(records):
    groups = {
        "FSDP": ("fsdp", records),
        "TP": ("tp", records),
        "CP, types with attention alone": ("cp", {n: r for n, r in records.items() if r["attention_only"]}),
        "CP, types with recurrence or convolution": (
            "cp",
            {n: r for n, r in records.items() if not r["attention_only"]},
        ),
        "EP, types with experts": ("ep", records),
        "PP": ("pp", records),
        "Router replay, types with experts": (REPLAY, records),
        "Shared prefixes": (PREFIXES, records),
    }
    lines = ["| Causal language models | Parity | Refused | Wrong, crashed or hung |", "|---|---|---|---|"]
    for label, (mode, own) in groups.items():
        counts = Counter(r["modes"][mode]["status"] for r in own.values() if mode in r["modes"])
        good, refused, total = counts["parity"], counts["refused"], counts.total()
        lines.append(
            f"| {label} | {good} of {total} ({good / total:.0%}) | {refused} | {total - good - refused} |"
        )
    packed = {
        "Packing": lambda own: _packing(own["fsdp"]),
        "Packing under CP, with each `cp_type`": _packed_cp,
    }
    for label, cell in packed.items():
        counts = Counter(cell(record["modes"]) for record in records.values())
        good, refused, total = counts["yes"], counts["no"] + counts[""], counts.total()
        lines.append(
            f"| {label} | {good} of {total} ({good / total:.0%}) | {refused} | {total - good - refused} |"
        )
    outcomes = [(name, outcome) for name, record in records.items() for outcome in record["modes"].values()]
    widened = sorted(
        {name for name, outcome in outcomes if "is allowed" in " ".join(outcome.get("notes", ()))}
    )
    if widened:
        worst = max(outcome.get("error", 0) for _, outcome in outcomes)
        names = ", ".join(f"`{name}`" for name in widened)
        lines.append(
            f"\nErrors are within 1e-4, but for types that [amplify rounding](verify.md#how-near-is-parity), "
            f"which reach {worst:.0e}: {names}."
        )
    return "\n".join(lines) + "\n"


def _listed(records):
    """Those with the same exceptions share a row."""
    by_remarks = {"none": []}
    for name, record in records.items():
        by_remarks.setdefault(remarks_on(record), []).append(label(name))
    rows = (f"| {remarks} | {', '.join(names)} |" for remarks, names in by_remarks.items())
    return "\n".join(["| Refusals and remarks | Types |", "|---|---|", *rows]) + "\n"


def _cell(outcome):
    if outcome["status"] == "parity":
        return "yes"
    return "no" if outcome["status"] == "refused" else f"**{outcome['status']}**"


def _refusal_to_pack(outcome):
    return next((note for note in outcome.get("notes", ()) if "Packed batches are refused" in note), "")


def _packing(outcome):
    return _cell(outcome) if outcome.get("packs") else "no" * bool(_refusal_to_pack(outcome))


def _packed_cp(outcomes):
    if outcomes["cp"]["status"] == "refused":
        return "no" * bool(_packing(outcomes["fsdp"]))
    cells = [_packing(outcomes[mode]) for mode in ("cp", *OTHER_CP_TYPES) if mode in outcomes]
    return next((cell for cell in cells if cell != "yes"), "yes")


def _reason(cause):
    found = ((re.search(pattern, cause), reason) for pattern, reason in _REASONS.items())
    return next((reason.format(*match.groups()) for match, reason in found if match), _shortened(cause))


def _shortened(text):
    return re.split(r"\. (?=[A-Z])", text.replace("|", "/"))[0].rstrip(".")
