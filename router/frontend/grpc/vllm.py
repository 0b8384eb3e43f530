"""Serves vllm.grpc.engine.VllmEngine, so that gateways made for vLLM can route here."""

import asyncio
import hashlib
import io
import time
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import grpc
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm

from paceline.common.files import DESCRIPTION_FILES, read_json
from paceline.proto.control_pb2 import RouterRole
from paceline.proto.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    GenerateRequest,
    Logprobs,
)
from paceline.proto.limits import home_count
from paceline.router.errors import Aborted, InvalidRequest
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.grpc.status import Context, as_call
from paceline.router.frontend.output.generation import Generation
from paceline.router.frontend.output.reply import Delta
from paceline.router.frontend.parsing import set_field

_HANDLED = {"request_id", "tokenized", "text", "sampling_params", "stream"}
# Replies hold no text, so most of what shapes text is inert.
_INERT = {"spaces_between_special_tokens", "skip_special_tokens"}
_FINISH_REASONS = {FINISH_REASON_STOP: "stop", FINISH_REASON_LENGTH: "length"}
_CHUNK_BYTES = 64 << 10


def _read_request(raw: vllm.GenerateRequest) -> GenerateRequest:
    """Our fields have vLLM's names. Its "zero means unset" holds, as a zero is never listed."""
    for field, value in raw.ListFields():
        if field.name not in _HANDLED and (field.name, value) != ("data_parallel_rank", 0):
            raise InvalidRequest(f"{field.name} is not supported")
    request = GenerateRequest()
    request.token_ids.ids.MergeFrom(raw.tokenized.input_ids)
    if raw.text:
        request.text = raw.text
    for field, value in raw.sampling_params.ListFields():
        if field.name == "choice":
            request.choice.values.extend(value.choices)
            request.choice.SetInParent()
        elif field.name in GenerateRequest.DESCRIPTOR.fields_by_name:
            set_field(request, field.name, value)
        elif field.name not in _INERT:
            raise InvalidRequest(f"{field.name} is not supported")
    return request


def _add_tops(scores: vllm.InputLogProbs | vllm.OutputLogProbs, entry: Logprobs) -> None:
    scores.top_logprobs.add(values=entry.top_logprobs[:], token_ids=entry.top_ids[:])


def _add_logprobs(
    message: vllm.GenerateStreamChunk | vllm.GenerateComplete,
    generation: Generation,
    delta: Delta,
    first: bool,
) -> None:
    if delta.encoded_logprobs:
        output = message.output_logprobs
        output.token_ids.extend(delta.token_ids)
        for entry in delta.logprobs():
            output.token_logprobs.append(entry.logprob)
            _add_tops(output, entry)
    if first and generation.request.options.HasField("prompt_logprobs"):
        prompt = message.input_logprobs
        prompt.token_ids.extend(generation.request.prompt)
        prompt.token_logprobs.add()  # The first token has none.
        prompt.top_logprobs.add()
        for entry in generation.replies[0].prompt_logprobs:
            prompt.token_logprobs.add(value=entry.logprob)
            _add_tops(prompt, entry)


def _chunk(generation: Generation, delta: Delta, cached: int, first: bool) -> vllm.GenerateResponse:
    response = vllm.GenerateResponse()
    chunk = response.chunk
    chunk.token_ids.extend(delta.token_ids)
    chunk.completion_tokens, chunk.index = len(delta.token_ids), delta.index
    chunk.prompt_tokens, chunk.cached_tokens = len(generation.request.prompt), cached
    _add_logprobs(chunk, generation, delta, first)
    return response


def _complete(generation: Generation, choice: Delta, streamed: bool) -> vllm.GenerateResponse:
    """Gives the choice's totals. One that has not finished was aborted."""
    tokens, choices = generation.tokens(choice.index), generation.statistics()
    own = choices[choice.index]
    message = vllm.GenerateComplete(
        output_ids=tokens,
        finish_reason=_FINISH_REASONS.get(choice.finish_reason, "abort"),
        completion_tokens=len(tokens),
        spec_draft_tokens=own.drafted,
        spec_accepted_tokens=sum(count * steps for count, steps in own.accepted.items()),
        index=choice.index,
        prompt_tokens=len(generation.request.prompt),
        cached_tokens=choices[0].cached_tokens,
    )
    if not streamed:
        _add_logprobs(message, generation, choice, first=True)
    if choice.stop_token_id is not None:
        message.matched_token_id = choice.stop_token_id
    elif choice.stop_string is not None:
        message.matched_stop_str = choice.stop_string
    return vllm.GenerateResponse(complete=message)


class VllmEngine:
    """Translates between vLLM's gRPC messages and paceline.v1's."""

    def __init__(self, engine: Engine, role: RouterRole) -> None:
        self._engine, self._role, self._started = engine, role, time.monotonic()
        self._config = read_json(Path(engine.model.folder) / "config.json")
        # The key is a tenant and an id. The id is only a handle for Abort, and may be used twice.
        self._by_id: defaultdict[tuple[int, str], list[asyncio.Future[None]]] = defaultdict(list)
        engine.core.on_abort(self._abort_here)

    async def Generate(self, request: vllm.GenerateRequest, context: Context) -> None:
        engine = self._engine
        async with as_call(engine, self._role, context, request.request_id) as caller:
            with self._abortable(caller.tenant, request.request_id) as aborted:
                read = partial(_read_request, request)
                ours = await engine.off_loop.unless_small(read, request.ByteSize())
                async with engine.serve(caller, ours, whole=not request.stream) as (started,):
                    # vLLM's messages have no field for it.
                    fingerprint = "x-system-fingerprint", started.fingerprint
                    await context.send_initial_metadata((fingerprint,))
                    aborted.add_done_callback(lambda _: started.fail(Aborted("")))
                    await self._relay(started, request.stream, context)

    @contextmanager
    def _abortable(self, tenant: int, request_id: str) -> Iterator[asyncio.Future[None]]:
        aborted, handles = asyncio.Future[None](), self._by_id[tenant, request_id]
        handles.append(aborted)
        try:
            yield aborted
        finally:
            handles.remove(aborted)
            if not handles:
                del self._by_id[tenant, request_id]

    @staticmethod
    async def _relay(generation: Generation, stream: bool, context: Context) -> None:
        unfinished, heard = set(range(len(generation.replies))), set[int]()
        try:
            if not stream:
                for choice in await generation.whole():
                    await context.write(_complete(generation, choice, streamed=False))
                return
            async for deltas in generation.pieces():
                if not heard:
                    cached = generation.statistics()[0].cached_tokens
                for choice in deltas:
                    first = choice.index not in heard
                    await context.write(_chunk(generation, choice, cached, first))
                    heard.add(choice.index)
                    if choice.finish_reason:
                        unfinished.remove(choice.index)
                        await context.write(_complete(generation, choice, streamed=True))
        except Aborted:
            for index in unfinished:
                await context.write(_complete(generation, Delta(index), streamed=True))

    async def Abort(self, request: vllm.AbortRequest, context: Context) -> vllm.AbortResponse:
        async with as_call(self._engine, self._role, context) as caller:
            await self._engine.core.abort_everywhere(caller.tenant, request.request_ids)
        return vllm.AbortResponse()

    def _abort_here(self, tenant: int, request_ids: Sequence[str]) -> None:
        """Every frontend hears of an Abort, as its requests may have come on other connections."""
        for request_id in request_ids:
            for aborted in self._by_id.get((tenant, request_id), ()):
                if not aborted.done():
                    aborted.set_result(None)

    async def HealthCheck(self, request: Any, context: Context) -> vllm.HealthCheckResponse:
        core = self._engine.core
        return vllm.HealthCheckResponse(healthy=core.ready, message=core.health)

    async def GetModelInfo(self, request: Any, context: Context) -> vllm.GetModelInfoResponse:
        model, length, config = self._engine.model, self._engine.validator.max_length, self._config
        return vllm.GetModelInfoResponse(
            model_path=model.source,
            tokenizer_path=model.source,
            served_model_name=model.name,
            is_generation=True,
            max_context_length=length,
            max_req_input_len=max(length - 1, 0),
            vocab_size=model.vocab_size,
            model_type=config["model_type"],
            architectures=config.get("architectures"),
            eos_token_ids=model.eos_ids,
            pad_token_id=config.get("pad_token_id"),
            bos_token_id=config.get("bos_token_id"),
        )

    async def GetServerInfo(self, request: Any, context: Context) -> vllm.GetServerInfoResponse:
        load, limits = await self._engine.core.load(), self._engine.limits
        return vllm.GetServerInfoResponse(
            active_requests=load.running + load.waiting,
            uptime_seconds=time.monotonic() - self._started,
            server_type="vllm-grpc",
            data_parallel_size=1,
            block_size=limits.block_rows,
            max_num_seqs=limits.max_num_seqs,
            constrained_decoding_start="after_reasoning",
        )

    async def GetLoads(self, request: Any, context: Context) -> vllm.GetLoadsResponse:
        load, limits = await self._engine.core.load(), self._engine.limits
        tokens = home_count(limits) * limits.kv_blocks * limits.block_rows
        entry = vllm.SchedulerLoad(
            num_running_reqs=load.running,
            num_waiting_reqs=load.waiting,
            num_total_reqs=load.running + load.waiting,
            num_used_tokens=round(load.kv_usage * tokens),
            max_total_num_tokens=tokens,
            token_usage=load.kv_usage,
            utilization=load.kv_usage,
            max_running_requests=limits.max_num_seqs,
            num_waiting_uncached_tokens=load.waiting_tokens,
        )
        now = datetime.now(UTC).isoformat()
        return vllm.GetLoadsResponse(
            timestamp=now, version=version("paceline"), dp_rank_count=1, loads=[entry]
        )

    async def GetTokenizer(self, request: Any, context: Context) -> None:
        archive = await self._engine.off_loop(lambda: self._tokenizer_archive)
        for start in range(0, len(archive), _CHUNK_BYTES):
            last = start + _CHUNK_BYTES >= len(archive)
            digest = hashlib.sha256(archive).hexdigest() if last else ""
            data = archive[start : start + _CHUNK_BYTES]
            await context.write(common_pb2.GetTokenizerChunk(data=data, sha256=digest))

    @cached_property
    def _tokenizer_archive(self) -> bytes:
        buffer, folder = io.BytesIO(), Path(self._engine.model.folder)
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in DESCRIPTION_FILES:
                if (folder / name).is_file():
                    archive.writestr(name, (folder / name).read_bytes())
        return buffer.getvalue()

    async def _unimplemented(self, request: Any, context: Context) -> None:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "Paceline does not offer this method")

    Embed = FlushCache = StartProfile = StopProfile = SubscribeKvEvents = _unimplemented
