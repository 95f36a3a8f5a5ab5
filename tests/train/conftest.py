import functools

import pytest

from ..support import zoo
from .support import VOCAB, make_tokenizer


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """`chat_model(family)` is a folder with a tiny model and a tokenizer."""

    @functools.cache
    def saved(family="qwen3", template="qwen2_5", **changes):
        folder = tmp_path_factory.mktemp(family)
        zoo.build(family, **{"vocab_size": VOCAB} | changes).save_pretrained(folder)
        make_tokenizer(template).save_pretrained(folder)
        return folder

    return saved
