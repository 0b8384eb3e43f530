"""The loop of a rank that is not its home's first member. It runs each pass that it is sent.

It sleeps on its socket between passes. Spinning there would take the core from the router and from
ZeroMQ's threads, which is when they need it.
"""

from typing import NoReturn

from paceline.common.errors import WireError
from paceline.proto.wire_pb2 import CommittedRows, VerifyCommand
from paceline.worker.parallel.channel import Channel
from paceline.worker.runtime.executor import Executor
from paceline.worker.speculation.drafters.shared import DraftExecutor


def obey(first: Channel, executor: Executor, drafter: DraftExecutor | None) -> NoReturn:
    if load := executor.model.expert_load:
        load.forget()
    while True:
        command = first.receive(VerifyCommand)
        if not command.HasField("draft_pass"):
            executor.forward(command)
            if load:
                load.end_step()
            executor.commit(command, first.receive(CommittedRows))
        elif drafter:
            drafter.run(command)
        else:
            raise WireError("a drafter's pass came to a rank that has no part of one")
