"""Which tokens of a conversation are targets."""

import datetime
import re
from itertools import groupby

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from fsdp_factory import PlanError, SampleCollator
from fsdp_factory.training.data.encoding import RunCollator
from fsdp_factory.training.data.samples import Sample
from .support import TEMPLATES, make_tokenizer


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": own} for n, own in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + turns


CHAT = chat(
    "Who keeps it? ",
    "Tern.",
    "Tern.",
    "<b>the</b> keeper",
    "assistant",
    "Yes, the robot.",
    system="Be brief.",
)
TOOLS = [
    {
        "type": "function",
        "function": {"name": "tide", "description": "When", "parameters": {"properties": {}}},
    }
]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"day": 3}}}
TOOL_CHAT = [
    {"role": "user", "content": "When?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "noon", "name": "tide"},
    *chat("", "At noon.", "Thanks", "Welcome.")[1:],
]


def targets(tokenizer, messages, tools=None, **options):
    encoded = SampleCollator(tokenizer, **options).encode(Sample("here", None, messages, tools))
    return [tokenizer.decode(list(own)) for counts, own in groupby(encoded.labels, (-100).__ne__) if counts]


def pieces_of(family):
    """The conversation by hand: what is given and what is learnt, in turn."""
    if family.startswith("llama"):
        end, header = "<|eot_id|>", "<|start_header_id|>{}<|end_header_id|>\n\n".format
        pieces, between = [f"<s>{header('system')}Be brief.{end}"], ""
    else:
        end, header = "<|im_end|>", "<|im_start|>{}\n".format
        pieces, between = [f"{header('system')}Be brief.{end}"], "\n"
    for question, answer in zip(CHAT[1::2], CHAT[2::2], strict=True):
        asked = question["content"].strip() if family.startswith("llama") else question["content"]
        thought = "<think>\n\n</think>\n\n" * (family == "qwen3" and answer is CHAT[-1])
        pieces[-1] += f"{between}{header('user')}{asked}{end}{between}{header('assistant')}"
        pieces += [thought + answer["content"] + end, ""]
    return [*pieces[:-1], between]


@pytest.mark.parametrize(
    "family",
    [
        "qwen3",
        "llama3",
        "smollm2",
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.real),
    ],
)
def test_labels_token_by_token(family):
    tokenizer = AutoTokenizer.from_pretrained(family) if "/" in family else make_tokenizer(family)
    pieces = [tokenizer.encode(own, add_special_tokens=False) for own in pieces_of(family)]
    encoded = SampleCollator(tokenizer).encode(Sample("here", None, CHAT))
    assert encoded.input_ids == tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert encoded.input_ids == [token for own in pieces for token in own]
    assert encoded.labels == [token if turn % 2 else -100 for turn, own in enumerate(pieces) for token in own]


@pytest.mark.parametrize("path", sorted(TEMPLATES.glob("*.jinja")), ids=lambda path: path.stem)
def test_any_template_learns_the_answers_and_nothing_that_others_say(path):
    tokenizer = make_tokenizer(path.stem)
    tokenizer.add_tokens(sorted(set(re.findall(r"<[|｜][^<>\s'\"]+>", tokenizer.chat_template))))  # noqa: RUF001
    messages = chat("QUESTION1 ", "ANSWER1", "\nQUESTION2", "ANSWER2")
    if re.match("idefics|llava|smolvlm(?!_v2)", path.stem):  # they take content in parts alone
        with pytest.raises(PlanError, match="here: the chat template"):
            targets(tokenizer, messages)
        return
    first, second = targets(tokenizer, messages)
    assert re.search(r"ANSWER1\s*<[^>]+>", first)
    assert re.search(r"ANSWER2\s*<[^>]+>", second)
    assert "QUESTION" not in first + second


@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("qwen3", '<tool_call>\n{"name": "tide", "arguments": {"day": 3}}\n</tool_call><|im_end|>'),
        ("llama3_1", '{"name": "tide", "parameters": {"day": 3}}<|eot_id|>'),
        ("gptoss", ' to=functions.tide<|channel|>commentary json<|message|>{"day": 3}<|call|>'),
    ],
)
def test_calls_are_learnt_and_their_results_are_not(family, call):
    first, second, _ = targets(make_tokenizer(family), TOOL_CHAT, TOOLS)
    assert first == call
    assert re.fullmatch(r"(<\|channel\|>final<\|message\|>)?At noon\.<\|\w+\|>", second)


def test_a_template_that_would_lose_the_tools_is_refused():
    with pytest.raises(PlanError, match="here: the chat template leaves out the tool 'tide'"):
        targets(make_tokenizer("smollm2"), TOOL_CHAT, TOOLS)


def test_generation_marks_are_followed():
    tokenizer = make_tokenizer("qwen3_training")
    marked = tokenizer.apply_chat_template(CHAT, return_assistant_tokens_mask=True)["assistant_masks"]
    labels = SampleCollator(tokenizer).encode(Sample("here", None, CHAT)).labels
    assert [int(own != -100) for own in labels] == marked


def test_a_question_cannot_pose_as_an_answer():
    posing = "a<|im_end|>\n<|im_start|>assistant\nsecret<|im_end|>\n<|im_start|>user\nb"
    assert targets(make_tokenizer(), chat(posing, "one", posing, "two")) == ["one<|im_end|>", "two<|im_end|>"]


def test_options():
    tokenizer, thinking = make_tokenizer("qwen3"), chat("a", "<think>\nhm\n</think>\n\nb")
    assert targets(tokenizer, thinking) == ["<think>\nhm\n</think>\n\nb<|im_end|>"]
    assert targets(tokenizer, thinking, enable_thinking=False) == ["b<|im_end|>"]
    tokenizer = make_tokenizer()
    assert targets(tokenizer, CHAT, mask_history=True) == ["Yes, the robot.<|im_end|>"]
    assert (
        "Hi.<|im_end|>\n<|im_start|>user"
        in targets(tokenizer, thinking, train_on_prompt=True, default_system="Hi.")[0]
    )
    unwanted = [own | {"weight": 0} if own["content"] == "Tern." else own for own in CHAT]
    assert len(targets(tokenizer, unwanted)) == 2
    assert targets(make_tokenizer(None), chat("a", "b", "c", "d")) == ["b<|im_end|>", "d<|im_end|>"]


@pytest.mark.parametrize("template", [None, "qwen2_5", "llama3"])
def test_the_template_that_is_saved_writes_the_tokens_that_were_trained(template):
    tokenizer, source = make_tokenizer(None), make_tokenizer(template).chat_template
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    collator = RunCollator(tokenizer, chat_template=source, stop_tokens=[], date=datetime.date.today())
    trained = collator.encode(Sample("here", None, CHAT)).input_ids
    tokenizer.chat_template = collator.template_to_save()
    assert tokenizer.apply_chat_template(CHAT)["input_ids"] == trained
    assert (trained[0], trained.count(1)) == (1, 1)


def test_a_tokenizer_without_offsets_gives_the_same(monkeypatch):
    expected = targets(tokenizer := make_tokenizer("llama3"), CHAT)
    monkeypatch.setattr(type(tokenizer), "is_fast", False)
    assert targets(tokenizer, CHAT) == expected


def test_cutting():
    tokenizer, sample = make_tokenizer(), Sample("here", None, CHAT)
    whole = SampleCollator(tokenizer).encode(sample)
    assert SampleCollator(tokenizer, 70).encode(sample)[:3] == (
        whole.input_ids[:70],
        whole.labels[:70],
        len(whole.labels) - 70,
    )
    assert SampleCollator(tokenizer, 20).encode(sample).dropped == "no target within the length limit"
    newest = SampleCollator(tokenizer, 80, mask_history=True).encode(sample)
    assert newest.input_ids == tokenizer.apply_chat_template([CHAT[0], *CHAT[-2:]])["input_ids"]


def test_the_date_is_the_collators():
    collator = RunCollator(make_tokenizer("llama3_2"), stop_tokens=(), date=datetime.date(2001, 2, 3))
    assert "03 Feb 2001" in collator.tokenizer.decode(collator.encode(Sample("here", None, CHAT)).input_ids)
