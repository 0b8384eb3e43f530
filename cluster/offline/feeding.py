"""Keeps a cluster busy with any number of requests, from a thread with no event loop of ours."""

import time
from collections import deque
from collections.abc import Generator, Sequence
from queue import SimpleQueue
from typing import Any

import grpc

from paceline.cluster.client import PacelineError
from paceline.proto.inference_pb2 import GenerateRequest, GenerateResponse
from paceline.proto.inference_pb2_grpc import InferenceStub

_PAUSE_SECONDS = 0.05


def responses(
    stub: InferenceStub, requests: Sequence[GenerateRequest], most_open: int
) -> Generator[tuple[int, GenerateResponse]]:
    """Each with its request's index, as they end. Closing the generator cancels the rest."""
    unsent, room = deque(range(len(requests))), most_open
    calls: dict[Any, int] = {}
    ended: SimpleQueue[Any] = SimpleQueue()
    try:
        while unsent or calls:
            while unsent and len(calls) < room:
                index = unsent.popleft()
                calls[call := stub.Generate.future(requests[index])] = index
                call.add_done_callback(ended.put)
            index = calls.pop(call := ended.get())
            if call.code() == grpc.StatusCode.OK:
                room = min(room + 1, most_open)
                yield index, call.result()
            elif "retry-after" in dict(call.trailing_metadata() or ()):  # the queue is full
                unsent.appendleft(index)
                room = max(len(calls), 1)
                time.sleep(0 if calls else _PAUSE_SECONDS)
            else:
                raise PacelineError(call.code(), f"prompt {index}: {call.details()}")
    finally:
        for call in calls:
            call.cancel()
