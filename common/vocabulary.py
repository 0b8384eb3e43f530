"""Reads a model's vocabulary in the form of tokenizer.json, whichever file the checkpoint has."""

import base64
import json
from pathlib import Path
from typing import Any

from paceline.common.errors import StartupError
from paceline.common.files import TIKTOKEN, TOKENIZER, read_json, read_text

# Byte-level vocabularies spell a printable byte as itself, and the others as the letters from 256.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
LETTER_OF_BYTE = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + index) for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}

# A tiktoken file holds only ranks. Kimi keeps the rest in its tokenizer's code, which is not run.
_KIMI_CLASS = "TikTokenTokenizer"
_RESERVED_IDS = 256
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _CLITIC = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_CLITIC}|{_LEAD}{_UPPER}+{_LOWER}*{_CLITIC}"
_KIMI_SPLIT = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def vocabulary_file(folder: Path) -> Path:
    """Returns the file that should hold the vocabulary. It may not exist."""
    has_only_ranks = (folder / TIKTOKEN).exists() and not (folder / TOKENIZER).exists()
    return folder / (TIKTOKEN if has_only_ranks else TOKENIZER)


def tokenizer_description(folder: Path) -> str:
    """Returns the JSON from which the tokenizers library and llguidance build a tokenizer."""
    path = vocabulary_file(folder)
    return read_text(path) if path.name == TOKENIZER else json.dumps(_describe_ranks(path))


def added_tokens(folder: Path) -> list[dict[str, Any]]:
    path = vocabulary_file(folder)
    if path.name == TOKENIZER:
        return list(read_json(path, optional=True).get("added_tokens", []))
    return _reserved_tokens(folder, len(read_text(path).split()) // 2)


def ordinary_tokens(folder: Path) -> Any:
    """Returns the tokens to compare with another folder's, or None if there is no vocabulary."""
    path = vocabulary_file(folder)
    if path.name == TOKENIZER:
        return (read_json(path, optional=True).get("model") or {}).get("vocab")
    return _read_ranks(path)


def _read_ranks(path: Path) -> dict[str, int]:
    """Maps each token's byte-level spelling to its rank."""
    words = read_text(path).split()
    try:
        tokens = (base64.b64decode(each, validate=True).decode("latin-1") for each in words[::2])
        pairs = zip(tokens, map(int, words[1::2]), strict=True)
        ranks = {token.translate(LETTER_OF_BYTE): rank for token, rank in pairs}
    except ValueError:
        raise StartupError(f"cannot read {path}: each line must be base64 and a rank") from None
    has_gaps = sorted(ranks.values()) != list(range(len(words) // 2))
    if has_gaps or not ranks.keys() >= set(LETTER_OF_BYTE.values()):
        raise StartupError(f"{path} is incomplete: it lacks some ranks or some bytes")
    return ranks


def _reserved_tokens(folder: Path, first: int) -> list[dict[str, Any]]:
    path = folder / "tokenizer_config.json"
    config = read_json(path)
    if (kind := config.get("tokenizer_class")) != _KIMI_CLASS:
        raise StartupError(
            f"{TIKTOKEN} can be read only as Kimi's {_KIMI_CLASS}, and {path} names {kind!r:.60}; "
            f"add a {TOKENIZER}"
        )
    named, ids = config.get("added_tokens_decoder", {}), range(first, first + _RESERVED_IDS)
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    try:
        if stray := [each for each in named if int(each) not in ids]:
            raise StartupError(f"{path} adds token {stray[0]}, which does not follow {TIKTOKEN}'s")
        tokens = (named.get(str(each), {"content": f"<|reserved_token_{each}|>"}) for each in ids)
        return [
            {"id": at, "content": each["content"], "special": each.get("special", True), **plain}
            for at, each in zip(ids, tokens, strict=True)
        ]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise StartupError(f"cannot read the added_tokens_decoder of {path}") from None


def _describe_ranks(path: Path) -> dict[str, Any]:
    """tiktoken joins the two neighbours that make the lowest rank, however that is split."""
    ranks = _read_ranks(path)
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    split = {"pattern": {"Regex": _KIMI_SPLIT}, "behavior": "Isolated", "invert": False}
    letters = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    letters["use_regex"] = False
    return {
        "version": "1.0",
        "added_tokens": _reserved_tokens(path.parent, len(ranks)),
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "Split", **split}, letters],
        },
        "decoder": letters,
        "model": {"type": "BPE", "vocab": ranks, "merges": merges, "ignore_merges": True},
    }
