"""The `data` section of a run file, and the description of one data set."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fsdp_factory._base.errors import PlanError, did_you_mean
from . import mindspeed
from .arguments import Section
from .fields import ANY_CASE, Amount, Count, Location, Size, comma_separated
from .reading import parse_json
from .strict import StrictModel


class Columns(StrictModel):
    """The columns' names, where they are not the usual ones. Once any is given, the optional columns that are
    not listed are not read."""

    prompt: str | None = None
    """The question, or in pre-training the text. Default: `instruction`, `prompt` or `text`."""
    query: str | None = None
    """Optional, and follows the question on a new line. Default: `input`."""
    response: str | None = None
    """The answer. Default: `output`, `response` or `completion`."""
    history: str | None = None
    """Optional pairs of earlier questions and answers."""
    messages: str | None = None
    """A conversation. Default: `conversations` or `messages`."""
    system: str | None = None
    """An optional system message."""
    tools: str | None = None
    """Optional JSON schemas of the functions that may be called."""
    chosen: str | None = None
    """For DPO, the better answer."""
    rejected: str | None = None
    """For DPO, the worse one."""


class Tags(StrictModel):
    """What a conversation's turns call their parts. ShareGPT's and OpenAI's words need no entry."""

    role_tag: str | None = None
    """The key of who speaks."""
    content_tag: str | None = None
    """The key of what is said."""
    user_tag: str | None = None
    """The user's role."""
    assistant_tag: str | None = None
    """The model's role."""
    system_tag: str | None = None
    """The role of a system message."""
    function_tag: str | None = None
    """The role of a function call."""
    observation_tag: str | None = None
    """The role of its result."""


def _paths(value: Any) -> Any:
    """Weights may stand between them."""
    return [str(own) if type(own) in (int, float) else own for own in comma_separated(value)]


class DatasetDescription(Section):
    """One data set, inline or as an entry of `dataset_info.json`."""

    section = "data.dataset"
    foreign = mindspeed.DATASET

    file_name: Annotated[list[Location], Field(min_length=1), BeforeValidator(_paths)] | None = None
    """Files, folders or patterns. In pre-training also Megatron prefixes, each after an optional weight."""
    hf_hub_url: str | None = None
    """In place of files, a data set's id on the Hugging Face Hub."""
    subset: str | None = None
    """Its configuration there."""
    split: str = "train"
    """Its split there."""
    folder: str | None = None
    """Its folder there."""
    formatting: Annotated[Literal["alpaca", "sharegpt", "openai", "text"], ANY_CASE] | None = None
    """Default: what each row's columns show."""
    ranking: bool = False
    """The rows are pairs of a chosen and a rejected answer, so that only `stage: dpo` takes them."""
    num_samples: Size | None = None
    """Draw this many rows at random, with repeats if there are too few."""
    columns: Columns | None = None
    """The columns' names."""
    tags: Tags | None = None
    """The words in a conversation's turns."""

    @classmethod
    def _screen(cls, values: Any, problems: Any) -> dict[str, Any]:
        if ("file_name" in values) == ("hf_hub_url" in values) and not values.keys() & cls.foreign.switches:
            unknown = [name for name in values if name not in cls.model_fields]
            hint = f" It has {unknown[0]!r}. {did_you_mean(unknown[0], cls.model_fields)}" if unknown else ""
            raise PlanError(f"a data set needs either file_name or hf_hub_url.{hint}")
        return super()._screen(values, problems)


def _datasets(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            value = parse_json(value.encode())
        except ValueError as error:
            raise ValueError(f"Input should be JSON, with double quotes ({error})") from None
    entries = comma_separated(value)
    if not all(isinstance(own, str | dict | DatasetDescription) for own in entries):
        raise ValueError("Input should be files, names or descriptions of data sets")
    return [DatasetDescription(**own) if isinstance(own, dict) else own for own in entries]


Datasets = Annotated[list[DatasetDescription | str], Field(min_length=1), BeforeValidator(_datasets)]
Shares = Annotated[list[Amount], Field(min_length=1), BeforeValidator(comma_separated)]


class DataArguments(Section):
    """What `fsdp-factory train` reads, and how that becomes rows of tokens."""

    section = "data"
    foreign = mindspeed.DATA

    dataset: Datasets
    """Files, names in `dataset_info.json`, Hub ids or descriptions: a list, or separated by commas."""
    eval_dataset: Datasets | None = None
    """The same, for evaluation."""
    dataset_dir: Location | None = None
    """Holds `dataset_info.json`, and relative files. `ONLINE` takes names as Hub ids, and `REMOTE:repo` gets
    the file from a data set on the Hub. Default: the current folder, then `configs/fsdp2/data`."""
    data_manager_type: Annotated[Literal["lf", "mg"], ANY_CASE] | None = None
    """The stage picks the pipeline. `mg` needs `pt`, turns `append_eod` off and passes over `max_samples`."""
    template: Location | None = None
    """A `.jinja` file, or `empty`, which adds nothing. `qwen3` and `gpt` serve a tokenizer that has no chat
    template. Default: the tokenizer's."""
    cutoff_len: Annotated[Size, Field(ge=2)] | None = None
    """The most tokens in a row; in pre-training, exactly. Default: 2,048, or the model's limit if less."""
    train_on_prompt: bool = False
    """Prompts count in the loss too."""
    mask_history: bool = False
    """Only the last answer counts, and the oldest turns are cut first."""
    default_system: str | None = None
    """The system message of rows that have none."""
    enable_thinking: bool | None = None
    """Passed to the template. False also removes the answers' reasoning."""
    tool_format: Annotated[Literal["qwen"], ANY_CASE] | None = None
    """The template writes function calls. `qwen` checks that it does so in Qwen's way."""
    packing: bool = False
    """Several samples in a row, which do not attend to one another."""
    neat_packing: bool = False
    """The same."""
    max_samples: Size | None = None
    """Keep the first so many rows of each data set."""
    mix_strategy: Annotated[Literal["concat", "interleave_under", "interleave_over"], ANY_CASE] = "concat"
    """Join data sets, or draw from them until the first has ended (`under`) or all have (`over`)."""
    interleave_probs: Shares | None = None
    """A weight for each data set. Default: equal ones."""
    val_size: Amount = 0.0
    """A share, or from 1 on a number, of the samples to hold out for evaluation."""
    split: Annotated[Shares, Field(max_length=3)] | None = None
    """In pre-training, the proportions of documents for training, evaluation and neither, as in `98,2,0`."""
    max_eval_samples: Size | None = None
    """Evaluate on the first so many rows."""
    eval_on_each_dataset: bool = False
    """Report a loss for each of `eval_dataset`."""
    streaming: bool = False
    """Read rows as training needs them. Needs `max_steps`."""
    buffer_size: Size = 16384
    """Rows among which a stream is shuffled."""
    append_eod: bool | None = None
    """In pre-training, end each text with the end token. Default: on, except with `data_manager_type: mg`."""
    reset_attention_mask: bool = False
    """In pre-training, the documents of a row neither attend to nor predict one another."""
    preprocessing_batch_size: Size = 1000
    """Samples that are tokenized together, and that packing draws on."""
    preprocessing_num_workers: Count | None = None
    """Processes that tokenize."""
    tokenized_path: Location | None = None
    """Where tokenized data is kept, and found again. Default: in the cache of `datasets`."""

    @property
    def packs(self) -> bool:
        return self.packing or self.neat_packing

    @property
    def ends_documents(self) -> bool:
        return self.data_manager_type != "mg" if self.append_eod is None else self.append_eod
