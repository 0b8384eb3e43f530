"""A folder with tiktoken.model and no tokenizer.json, against the tiktoken library."""

import random

import pytest
import tiktoken

from paceline.common.errors import StartupError
from paceline.common.vocabulary import ordinary_tokens
from paceline.router.frontend.formats.tokenizer import Tokenizer, read_added_tokens
from tests.checkpoints import CORPUS, edit_json
from tests.support.published_chats import byte_level, ranks_of, write_ranks

# Kimi's, from tokenization_kimi.py in moonshotai/Kimi-K2-Instruct.
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
ALTERNATIVES = [
    r"[\p{Han}]+",
    *(
        r"[^\r\n\p{L}\p{N}]?" + letters + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        for letters in (f"{UPPER}*{LOWER}+", f"{UPPER}+{LOWER}*")
    ),
    *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
]
PIECES = [*CORPUS.split()[:9], *"aaAb 0123 \n\r\t\xa0\x85.!{é\u0301日本語のカ🦊", "'S", "'ll", "  "]


def random_text(rng, length, pieces=PIECES):
    return "".join(rng.choices(pieces, k=length))


@pytest.fixture(scope="module")
def ranks():
    return ranks_of(byte_level(random_text(random.Random(0), 20_000), 2000))


@pytest.fixture
def folder(ranks, tmp_path):
    write_ranks(tmp_path, ranks, ["[EOS]", "<|im_end|>"], ["<think>"])
    return tmp_path


def test_ids_are_tiktokens(folder, ranks):
    first, rng, tokenizer = len(ranks), random.Random(1), Tokenizer(folder)
    named = {first: "[EOS]", first + 2: "<|im_end|>", first + 4: "<think>"}
    added = {named.get(at, f"<|reserved_token_{at}|>"): at for at in range(first, first + 256)}
    oracle = tiktoken.Encoding(
        "kimi", pat_str="|".join(ALTERNATIVES), mergeable_ranks=ranks, special_tokens=added
    )
    for _ in range(500):
        text = random_text(rng, 40, [*PIECES, *list(added)[:5]])
        assert tokenizer.encode(text) == oracle.encode(text, allowed_special="all")
        assert tokenizer.decode(tokenizer.encode(text), keep_special=True) == text
    assert read_added_tokens(folder, first + 256) == added
    assert tokenizer.special_ids == set(added.values()) - {added["<think>"]}


def test_a_drafters_tokenizer_json_may_have_the_same_tokens(granite, tmp_path):
    write_ranks(tmp_path, ranks_of(byte_level()), ["[EOS]"])
    (converted := tmp_path / "converted").mkdir()
    (converted / "tokenizer.json").write_text(byte_level())
    assert ordinary_tokens(granite) != ordinary_tokens(tmp_path) == ordinary_tokens(converted)


@pytest.mark.parametrize(
    ("lines", "config", "message"),
    [
        ("not base64!", {}, "each line must be"),
        ("YQ== 0", {}, "is incomplete"),
        ("version https://git-lfs.github.com/spec/v1", {}, "Git LFS pointer"),
        (None, {"tokenizer_class": "Other"}, "only as Kimi's"),
        (None, {"added_tokens_decoder": {"5": {"content": "x"}}}, "adds token 5"),
        (None, {"added_tokens_decoder": {"x": 1}}, "cannot read the added_tokens_decoder"),
    ],
)
def test_a_bad_vocabulary_stops_the_start(folder, lines, config, message):
    if lines:
        (folder / "tiktoken.model").write_text(lines)
    edit_json(folder / "tokenizer_config.json", **config)
    with pytest.raises(StartupError, match=message):
        Tokenizer(folder)
