"""Writes requests, updates and errors as the messages of frontend.proto, and reads them back."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from paceline.proto.frontend_pb2 import Error, Seat, Statistics, Tokens, Update
from paceline.proto.tokens import pack, unpack
from paceline.router.errors import RequestError, kind_of
from paceline.router.request import Request
from paceline.router.updates import Ending, Times, TokenUpdate

Integers = NDArray[np.integer]

# A stream's number says whether it has logprobs, so a frontend can skip those of one that it has
# already forgotten.
WANTS_LOGPROBS = 1
STREAM_STEP = 2


def write_error(error: RequestError) -> Error:
    return Error(code=error.code, message=str(error), field=error.field)


def read_error(error: Error) -> RequestError:
    return kind_of(error.code)(error.message, error.field if error.HasField("field") else None)


def write_request(request: Request, seat: Seat) -> None:
    seat.ids.extend(unpack(request.prompt, request.parameters.codebooks))
    seat.parameters.CopyFrom(request.parameters)
    seat.stop_ids.extend(request.stop_ids)
    if request.routed_experts:
        seat.routed_experts.CopyFrom(request.routed_experts)


def read_request(seat: Seat) -> Request:
    return Request(
        pack(seat.ids[:], seat.parameters.codebooks),
        seat.parameters,
        stop_ids=frozenset(seat.stop_ids),
        routed_experts=seat.routed_experts if seat.HasField("routed_experts") else None,
    )


def write_update(update: TokenUpdate, codebooks: int, message: Update) -> None:
    message.ids.extend(unpack(update.tokens, codebooks))
    message.drafted, message.routed_experts = update.drafted, update.routed_experts
    if update.ending:
        message.ending = update.ending.value
    if update.error:
        message.error.CopyFrom(write_error(update.error))
    if update.logprobs:
        message.logprobs.extend(update.logprobs)
    if update.prompt_logprobs:
        message.prompt_logprobs.extend(update.prompt_logprobs)


def read_update(message: Update, choice: int, codebooks: int) -> TokenUpdate:
    return TokenUpdate(
        choice,
        pack(message.ids[:], codebooks),
        Ending(message.ending) if message.ending else None,
        message.logprobs[:],
        read_error(message.error) if message.HasField("error") else None,
        message.prompt_logprobs[:],
        message.routed_experts,
        message.drafted,
    )


def write_statistics(times: Times, cached_tokens: int, preemptions: int) -> Statistics:
    return Statistics(
        queued=times.queued,
        admitted=times.admitted,
        first_token=times.first_token,
        last_token=times.last_token,
        paused_seconds=times.paused,
        interrupted=times.interrupted,
        cached_tokens=cached_tokens,
        preemptions=preemptions,
    )


def read_times(statistics: Statistics, arrived: float, last_token: float) -> Times:
    return Times(
        arrived,
        statistics.queued,
        statistics.admitted,
        statistics.first_token,
        last_token,
        statistics.paused_seconds,
        statistics.interrupted,
    )


def write_tokens(
    streams: Integers,
    counts: Integers,
    drafted: Integers,
    tokens: Integers,
    logprobs: Sequence[bytes],
    now: float,
) -> Tokens:
    """A span is narrower than 256 rows, so a byte holds a count."""
    return Tokens(
        time=now,
        streams=streams.astype(np.uint64).tobytes(),
        counts=counts.astype(np.uint8).tobytes(),
        drafted=drafted.astype(np.uint8).tobytes(),
        tokens=tokens.astype(np.uint32).tobytes(),
        logprobs=logprobs,
    )


def read_streams(message: Tokens) -> list[int]:
    return memoryview(message.streams).cast("Q").tolist()


def read_tokens(message: Tokens) -> list[int]:
    return memoryview(message.tokens).cast("I").tolist()
