"""Keeps a cluster busy with any number of requests, from a thread with no event loop of ours."""

import json
import time
from collections import deque
from collections.abc import Generator, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple

import grpc

from paceline.cluster.client import PacelineError
from paceline.proto.inference_pb2 import GenerateRequest, GenerateResponse
from paceline.proto.inference_pb2_grpc import InferenceStub
from paceline.router.scheduling.sequence import Times


class Answer(NamedTuple):
    place: int  # of its request
    response: GenerateResponse
    times: Times


def answers(
    stub: InferenceStub, requests: Sequence[GenerateRequest], most_open: int
) -> Generator[Answer]:
    """As they end. Closing the generator cancels the rest.

    Other threads may fill the queue too. A refused request waits for one of these to end, or, with
    none open, for as long as the router says.
    """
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
            trailers = dict(call.trailing_metadata() or ())
            if call.code() == grpc.StatusCode.OK:
                room = min(room + 1, most_open)
                yield Answer(index, call.result(), Times(**json.loads(trailers["x-times"])))
            elif "retry-after" in trailers:
                unsent.appendleft(index)
                room = max(len(calls), 1)
                time.sleep(0 if calls else float(trailers["retry-after"]))
            else:
                raise PacelineError(call.code(), f"prompt {index}: {call.details()}")
    finally:
        for call in calls:
            call.cancel()
