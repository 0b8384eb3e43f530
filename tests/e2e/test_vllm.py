"""The stock VllmEngineStub against a real cluster."""

import hashlib
import io
import zipfile

import grpc
import pytest
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm

from tests.support.clusters import frozen_worker, wait_until
from tests.support.features import END_THINK, THINK

PROMPT = [5, 6, 7, 8]


def request(stream=True, request_id="", ids=PROMPT, **sampling):
    return vllm.GenerateRequest(
        request_id=request_id, tokenized={"input_ids": ids}, stream=stream, sampling_params=sampling
    )


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 0},
        {"temperature": 0},
        {"seed": 9, "n": 2, "top_k": 30, "repetition_penalty": 1.2, "logit_bias": {9: 2}},
        {"seed": 1, "regex": "[a-z ]+", "stop": ["e"], "min_tokens": 3},
    ],
)
def test_all_three_apis_give_the_same_tokens(cluster, stub, options):
    options = {"max_tokens": 25, **options}
    ours = cluster.client.generate(PROMPT, **{"temperature": None, **options})
    expected = [list(choice.token_ids) for choice in ours.choices]
    whole = [each.complete for each in stub.Generate(request(stream=False, **options))]
    assert [each.output_ids for each in whole] == expected
    assert [each.matched_stop_str for each in whole] == [each.stop_string for each in ours.choices]

    streamed, ended = [[] for _ in expected], []
    for each in stub.Generate(request(**options)):
        streamed[each.chunk.index] += each.chunk.token_ids
        if each.HasField("complete"):
            ended.append(each.complete.index)
            assert each.complete.completion_tokens == len(streamed[ended[-1]])
    assert (streamed, len(ended)) == (expected, len(expected))

    shape = {"regex": options.pop("regex", None)}
    body = {"prompt": PROMPT, "return_token_ids": True, "structured_outputs": shape, **options}
    choices = cluster.post("/v1/completions", **body).json()["choices"]
    assert [choice["token_ids"] for choice in choices] == expected


def test_logprobs(cluster, stub):
    options = {"temperature": 0, "max_tokens": 9, "logprobs": 2, "prompt_logprobs": 1}
    ours = cluster.client.generate(PROMPT, **options)
    *chunks, _ = [each.chunk for each in stub.Generate(request(**options))]
    values = [value for chunk in chunks for value in chunk.output_logprobs.token_logprobs]
    assert values == [each.logprob for each in ours.choices[0].logprobs]
    first, *scored = chunks[0].input_logprobs.token_logprobs
    assert not first.HasField("value")
    assert [each.value for each in scored] == [each.logprob for each in ours.prompt_logprobs]


def test_a_grammar_can_cover_the_thinking_block(stub):
    grammar = f'start: "a" <[{END_THINK}]> "b"'
    (reply,) = stub.Generate(
        request(False, ids=[THINK], grammar=grammar, grammar_from_first_token=True)
    )
    assert (len(reply.complete.output_ids), reply.complete.output_ids[1]) == (3, END_THINK)


def test_abort_ends_every_request_of_that_id_and_the_id_can_be_used_again(cluster, stub):
    with frozen_worker(cluster):
        calls = [stub.Generate(request(stream, "same", n=2)) for stream in (True, False)]
        wait_until(lambda: stub.GetLoads(vllm.GetLoadsRequest()).loads[0].num_total_reqs == 2)
        stub.Abort(vllm.AbortRequest(request_ids=["same", "unknown"]))
        assert [each.complete.finish_reason for call in calls for each in call] == ["abort"] * 4
    (again,) = stub.Generate(request(False, "same", max_tokens=2, min_tokens=2))
    assert again.complete.finish_reason == "length"
    cluster.assert_clean()


def test_what_is_not_supported_is_refused_by_name(stub):
    multimodal = request()
    multimodal.mm_inputs.SetInParent()
    for name, bad in {
        "mm_inputs": multimodal,
        "structural_tag": request(structural_tag="{}"),
        "truncate_prompt_tokens": request(truncate_prompt_tokens=0),
        "logprobs": request(logprobs=-1),
    }.items():
        with pytest.raises(grpc.RpcError, match=f"(?s)INVALID_ARGUMENT.*{name}"):
            list(stub.Generate(bad))
    with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
        stub.Embed(vllm.EmbedRequest())


def test_what_a_gateway_asks_first(stub, granite):
    assert stub.HealthCheck(vllm.HealthCheckRequest()).healthy
    info = stub.GetModelInfo(vllm.GetModelInfoRequest())
    assert (info.served_model_name, info.max_context_length, info.eos_token_ids) == (
        "tiny",
        400,
        [0],
    )
    assert stub.GetServerInfo(vllm.GetServerInfoRequest()).data_parallel_size == 1
    chunks = list(stub.GetTokenizer(common_pb2.GetTokenizerRequest()))
    data = b"".join(chunk.data for chunk in chunks)
    assert chunks[-1].sha256 == hashlib.sha256(data).hexdigest()
    archived = zipfile.ZipFile(io.BytesIO(data)).read("tokenizer.json")
    assert archived == (granite / "tokenizer.json").read_bytes()
