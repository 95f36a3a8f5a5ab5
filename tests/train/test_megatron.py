import pickle
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from fsdp_factory import PlanError
from fsdp_factory.training.data import megatron
from fsdp_factory.training.data.megatron import Blend, Corpus, IndexedTokens, permuted, write_tokens
from .support import write_megatron

LENGTHS = [3, 0, 40, 1, 7, 7, 12, 2, 0, 9, 5, 11]
DOCUMENTS = np.split(np.arange(sum(LENGTHS)), np.cumsum(LENGTHS)[:-1])
"""Each token is its own place. There are 12 x 8 + 1."""


def corpus_of(prefix, seed=0, documents=None, vocabulary=1000):
    file = IndexedTokens(prefix)
    return Corpus(file, documents or range(file.documents), 8, seed, vocabulary)


def epoch(corpus, number=0):
    return [np.concatenate(corpus.row(number * len(corpus) + n)).tolist() for n in range(len(corpus))]


@pytest.mark.parametrize("dtype", ["<u2", "<i4"])
@pytest.mark.parametrize("block", [1, 5, 4096])
def test_an_epoch_has_each_token_once_and_documents_stay_whole(tmp_path, monkeypatch, dtype, block):
    monkeypatch.setattr(megatron, "_BLOCK", block)
    prefix = write_megatron(tmp_path / "a", DOCUMENTS, dtype)
    assert epoch(corpus_of(prefix, seed=None)) == [list(range(n, n + 9)) for n in range(0, 96, 8)]
    rows = epoch(corpus := corpus_of(prefix))
    following = {a: b for row in rows for a, b in zip(row[:-1], row[1:], strict=True)}  # noqa: RUF007
    assert len(following) == len(set(following.values())) == 96
    assert all(following[token] == token + 1 for own in DOCUMENTS for token in own[:-1])
    assert rows != epoch(corpus, 1) != epoch(corpus_of(prefix, seed=1))
    assert rows == epoch(pickle.loads(pickle.dumps(corpus)))


def test_a_split_keeps_the_sentences_of_a_document_together(tmp_path):
    prefix = write_megatron(tmp_path / "a", DOCUMENTS, marks=[0, 3, 7, 12])
    assert {token for row in epoch(corpus_of(prefix, documents=range(1, 2))) for token in row} <= set(
        range(43, 70)
    )


def test_our_files_are_megatrons(tmp_path):
    write_megatron(tmp_path / "a", DOCUMENTS, "<i4")
    write_tokens(tmp_path / "b", [(np.arange(43), LENGTHS[:3]), (np.arange(43, 97), LENGTHS[3:])])
    for suffix in ("bin", "idx"):
        assert (tmp_path / f"a.{suffix}").read_bytes() == (tmp_path / f"b.{suffix}").read_bytes()


@pytest.mark.parametrize("size", [1, 2, 3, 64, 1000])
def test_the_permutation_is_one(size):
    order = [permuted(index, size, 7) for index in range(size)]
    assert sorted(order) == list(range(size))
    assert size < 1000 or abs(np.corrcoef(order, range(size))[0, 1]) < 0.1


def test_a_blend_keeps_its_weights_all_along_and_repeats_no_row_early(tmp_path):
    corpora = [
        corpus_of(write_megatron(tmp_path / f"{n}", [own + 100 * n for own in DOCUMENTS])) for n in range(3)
    ]
    blend = Blend(corpora, [Fraction(own) for own in ("0.2", "0.5", "0.3")], 36, separates=False)
    firsts = [int(blend[n]["input_ids"][0]) for n in range(100)]
    for length in range(1, 101):
        counts = Counter(own // 100 for own in firsts[:length])
        assert all(abs(counts[n] - length * share) < 2 for n, share in enumerate((0.2, 0.5, 0.3)))
    assert len(set([own for own in firsts if own < 100][:12])) == 12


@pytest.mark.parametrize(
    ("suffix", "change", "cause"),
    [
        ("bin", lambda own: own[:-2], "has 192 bytes, and its index describes 194"),
        ("bin", None, r"a\.bin is missing"),
        ("idx", lambda own: own[:-8], "cut off"),
        ("idx", lambda own: own[:5], "not Megatron's index"),
        ("idx", lambda own: own[:98] + b"\xff" + own[99:], "offsets are out of order"),
    ],
)
def test_damaged_files_are_refused(tmp_path, suffix, change, cause):
    path = Path(f"{write_megatron(tmp_path / 'a', DOCUMENTS)}.{suffix}")
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(PlanError, match=cause):
        epoch(corpus_of(str(tmp_path / "a")))


def test_tokens_of_another_tokenizer_are_refused(tmp_path):
    with pytest.raises(PlanError, match="document 12: the token 96 is outside"):
        epoch(corpus_of(write_megatron(tmp_path / "a", DOCUMENTS), vocabulary=96))
