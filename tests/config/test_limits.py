import pytest

from fsdp_factory import PlanError, load_arguments
from fsdp_factory.config import limits
from .test_files import written

MODEL = ["--model.model_name_or_path", "m"]
FREE = "--model.config_overrides"
DEEP = f"limit of {limits.DEPTH} levels"


def laughs(first, wrap):
    levels = (f"  a{i + 1}: &a{i + 1} {wrap % ', '.join([f'*a{i}'] * 9)}\n" for i in range(12))
    return f"data:\n  a0: &a0 {first}\n{''.join(levels)}"


TOO_MUCH = {
    "size.yaml": ("#" * (limits.CONFIG_BYTES + 1), "limit of 1,048,576 bytes"),
    "depth.yaml": ("data: " + "[" * 10**5, DEEP),
    "depth.json": ('{"data": ' + "[" * 10**5, DEEP),
    "depth.toml": ("data = " + "[" * 10**5, DEEP),
    "dots.toml": ("data" + ".a" * 10**4 + " = 1", DEEP),
    "chain.yaml": ("data:\n- &a0 []\n" + "".join(f"- &a{i + 1} [*a{i}]\n" for i in range(40)), DEEP),
    "aliases.yaml": (laughs("x", "[%s]"), "limit of 100,000 keys and values"),
    "merges.yaml": (laughs("{x: 1}", "{<<: [%s]}"), "limit of 100,000 keys and values"),
    "long_alias.yaml": (f"data: [&a {'x' * 10**5}{', *a' * 11}]", "1,048,576 characters"),
    "cycle.yaml": ("data: &a [*a]", "alias of itself"),
    "merge_cycle.yaml": ("data: &a {<<: *a}", "alias of itself"),
    "keys.toml": ("".join(f"k{i} = 1\n" for i in range(1001)), "limit of 1,000 keys"),
    "pattern.yaml": (f"parallel: {{fsdp_modules: {'a' * 1001}}}", "limit of 1,000 characters"),
    "patterns.json": ('{"parallel": {"tp_rowwise": [' + '"a",' * 20_000 + '"a"]}}', "at most 20000 items"),
    "digits.yaml": (f"model: {{seed: 0x{'f' * 5000}}}", "line 1: .* far too long"),
    "digits.json": (f'{{"data":\n{"9" * 5000}}}', "line 2: .* too many digits"),
    "digits.toml": (f"\ndata = {'9' * 5000}", "line 2: .* too many digits"),
    "hex.toml": (f"parallel.enable_chunk_batch = 0x{'f' * 5000}", "line 1: .* too many digits"),
    "number.yaml": (f"model: {{seed: {'9' * 4000}}}", "should be less than"),
    "value.yaml": (f"parallel: {{tp_size: {'x' * 10**5}}}", "tp_size='xxx"),
    "key.json": (f'{{"parallel": {{"{"x" * 10**5}": 1}}}}', "has no field 'xxx"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_past_a_limit_the_refusal_is_short_and_names_it(tmp_path, name):
    text, words = TOO_MUCH[name]
    with pytest.raises(PlanError, match=words) as caught:
        load_arguments(written(tmp_path, name, text), MODEL)
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize(
    ("name", "form"), [("a.yaml", "data: %s"), ("a.json", '{"data": %s}'), ("a.toml", "data = %s")]
)
def test_the_depth_limit_is_the_same_in_all_formats(tmp_path, name, form):
    deepest = "[" * limits.DEPTH + "]" * limits.DEPTH
    load_arguments(written(tmp_path, name, form % deepest), MODEL)
    with pytest.raises(PlanError, match=DEEP):
        load_arguments(written(tmp_path, name, form % f"[{deepest}]"), MODEL)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([FREE + ".a" * 10**4, "1"], DEEP),
        ([FREE, "[" * 10**5], DEEP),
        ([FREE, '{"a": 1, "a": 2}'], "given twice"),
        ([f"{FREE}.a", "9" * 5000], "too many digits"),
        (["x" * 10**5], "follows no flag"),
    ],
    ids=range(5),
)
def test_overrides_have_limits_too(overrides, words):
    with pytest.raises(PlanError, match=words) as caught:
        load_arguments(None, overrides + MODEL)
    assert len(str(caught.value)) < 1000


def test_reading_ends_after_a_thousand_repeats(tmp_path):
    with pytest.raises(PlanError) as caught:
        load_arguments(written(tmp_path, "a.toml", "a = 1\n" * 2000))
    assert "line 1002: reading ends here" in caught.value.problems[-1]


def test_only_the_first_hundred_problems_are_printed():
    with pytest.raises(PlanError, match="500 problems, the first 100") as caught:
        load_arguments(None, [*MODEL, "--parallel.fsdp_modules", *(f"{{{i}" for i in range(500))])
    assert (len(caught.value.problems), str(caught.value).count("\n")) == (500, 100)
