"""A reply depends on its tokens, never on how steps grouped them."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers

from paceline.proto.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, GenerateResponse
from paceline.proto.wire_pb2 import Outcome
from paceline.router.frontend.formats.tokenizer import Tokenizer
from paceline.router.frontend.output.text import StopFinder
from tests.checkpoints import EOS, VOCAB_SIZE
from tests.router.requests import StagedReply, make_request
from tests.support.responses import join_responses


@pytest.fixture(scope="module")
def byte_level(granite):
    return Tokenizer(granite)


@pytest.fixture(scope="module")
def sentence_piece(tmp_path_factory):
    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁The", "▁sky", "▁is"]
    model = models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True)
    made = tokenizers.Tokenizer(model)
    made.add_special_tokens(["</s>"])
    made.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    folder = tmp_path_factory.mktemp("sentence_piece")
    made.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


def stream(tokenizer, tokens, *, group=1, prompt=(5,), max_tokens=None, **fields):
    reply = StagedReply(
        make_request(prompt, max_tokens=max_tokens or len(tokens), **fields), tokenizer
    )
    pieces = []
    for start in range(0, len(tokens), group):
        if not reply.ended:
            reply.commit(Outcome(tokens=tokens[start : start + group]))
            pieces.append(reply.take().flattened())
    return pieces


def whole(*arguments, **options):
    pieces = stream(*arguments, **options)
    return join_responses(GenerateResponse(choices=[piece]) for piece in pieces).choices[0]


@pytest.mark.parametrize("max_tokens", range(1, 8))
@pytest.mark.parametrize("kind", ["stop", "stop_ids"])
def test_a_stop_inside_an_accepted_block(byte_level, kind, max_tokens):
    tokens = [byte_level.encode(letter)[0] for letter in "ab,cdef"]
    options = {kind: [","] if kind == "stop" else {tokens[2]}, "max_tokens": max_tokens}
    choice = whole(byte_level, tokens, group=7, **options)
    assert choice == whole(byte_level, tokens, **options)
    assert (choice.text, choice.token_ids) == ("ab"[:max_tokens], tokens[: min(max_tokens, 3)])
    assert choice.finish_reason == (FINISH_REASON_STOP if max_tokens > 2 else FINISH_REASON_LENGTH)


def test_no_part_of_a_stop_string_is_streamed(byte_level):
    tokens = byte_level.encode("two three four five six")
    assert whole(byte_level, tokens, stop=["six", "four five"]).text == "two three "
    cut = len(byte_level.encode("two three four"))
    assert whole(byte_level, tokens, stop=["four nine"], max_tokens=cut).text == "two three four"


@given(
    st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
    st.lists(st.text("abcd", max_size=3), max_size=12),
)
def test_only_what_may_start_a_stop_string_is_held_back(stops, pieces):
    finder, written, shown = StopFinder(stops, keep_stop=False), "", ""
    for piece in pieces:
        written, shown = written + piece, shown + finder.push(piece, may_stop=True)
        if hits := [(written.find(stop), stop) for stop in stops if stop in written]:
            start, stop = min(hits)
            assert (shown, finder.found) == (written[:start], stop)
            return
        ends = (written[start:] for start in range(len(written) + 1))
        held = next(end for end in ends if any(stop.startswith(end) for stop in stops))
        assert (shown + held, finder.found) == (written, "")


@pytest.mark.parametrize("kind", ["byte_level", "sentence_piece"])
def test_characters_are_never_split(kind, request):
    tokenizer = request.getfixturevalue(kind)
    prompt = tokenizer.encode("The 🦊")
    tokens = tokenizer.encode("The 🦊🦊 sky  is 日本語🙂")[len(prompt) :]
    assert whole(tokenizer, tokens, prompt=prompt).text == "🦊 sky  is 日本語🙂"
    cut = whole(tokenizer, tokens[:-1], prompt=prompt).text
    assert cut.endswith("\ufffd")
    assert cut.rstrip("\ufffd") == "🦊 sky  is 日本語"


def test_the_first_space_is_kept_even_after_a_special_token(sentence_piece):
    the, sky, is_ = sentence_piece.encode("The sky is")
    assert whole(sentence_piece, [sky, EOS, is_], prompt=[the, EOS]).text == " sky is"


@given(st.lists(st.integers(0, VOCAB_SIZE - 1), min_size=1, max_size=60), st.integers(1, 16))
def test_any_tokens_stream_to_the_text_that_they_decode_to(byte_level, tokens, group):
    assert whole(byte_level, tokens, group=group).text == byte_level.decode(tokens)


def test_a_long_run_of_invalid_bytes_is_let_through(byte_level):
    tokens = byte_level.encode("é")[1:] * 200
    pieces = stream(byte_level, tokens)
    assert any(piece.text for piece in pieces[:100])
    assert "".join(piece.text for piece in pieces) == "\ufffd" * 200


def test_an_error_after_the_stop_is_not_the_replys(byte_level):
    for stop_ids, error in ([7], ""), ([], "broken"):
        reply = StagedReply(make_request([5], stop_ids, max_tokens=9), byte_level)
        assert reply.commit(Outcome(tokens=[7], error="broken")) == 1
        assert reply.stage.ended
        assert (reply.ended, str(reply.error or "")) == (True, error)


def test_stop_strings_wait_for_min_tokens(byte_level):
    tokens = [byte_level.encode(letter)[0] for letter in "a,b,c"]
    for least, text in enumerate(["a", "a", "a,b", "a,b", "a,b,c"]):
        assert whole(byte_level, tokens, stop=[",", ",b!"], min_tokens=least).text == text


@pytest.mark.parametrize("max_tokens", [2, 3])
def test_the_end_of_a_grammar_is_a_stop_even_at_the_limit(byte_level, max_tokens):
    reply = StagedReply(make_request([5], max_tokens=max_tokens, logprobs=0), byte_level)
    reply.commit(Outcome(tokens=[7, 8, 9], logprobs=[{}] * 3, complete=True))
    choice = reply.take().flattened()
    assert len(choice.logprobs) == max_tokens
    assert choice.finish_reason == (FINISH_REASON_STOP if max_tokens == 3 else FINISH_REASON_LENGTH)
