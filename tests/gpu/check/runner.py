"""Runs commands in turn against a deadline, and writes down what happens as it happens.

Invariant: nothing that a command started outlives it. So this needs a process of its own, as it
ends every descendant of that process. It imports only the standard library, so that it can report
on a Python that lacks something.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_TO_DIE = 5


@dataclass(frozen=True)
class Step:
    name: str
    command: list
    seconds: float  # the most, so that one that hangs leaves time for the rest
    environment: dict = field(default_factory=dict)
    needed: bool = False  # by every later step
    skip: str = ""  # why this machine cannot run it


def run_steps(name, steps, folder, seconds):
    """Whether all passed. NAME.log gets their output, and NAME.txt a line for each."""
    _adopt_orphans()
    deadline, obstacle, passed = time.monotonic() + seconds, "", True
    folder.mkdir(parents=True, exist_ok=True)
    results = folder / f"{name}.txt"
    with results.open("w", buffering=1) as lines, (folder / f"{name}.log").open("wb", 0) as log:
        for step in steps:
            started = time.monotonic()
            if step.skip:
                outcome = f"skipped, as {step.skip}"
            elif obstacle or started >= deadline:
                outcome = f"NOT RUN, as {obstacle or 'no time was left'}"
            else:
                _show(log, f"\n== {name}: {step.name}\n".encode())
                outcome = _run(step, min(step.seconds, deadline - started), log)
            if not step.skip and outcome != "passed":
                passed = False
                obstacle = obstacle or f"it needs the step '{step.name}'" * step.needed
            line = f"{time.monotonic() - started:4.0f} s  {step.name}: {outcome}\n"
            lines.write(line)
            _show(log, line.encode())
    print(f"\n== {name}, as in {results}\n{results.read_text()}", end="", flush=True)
    return passed


def _run(step, seconds, log):
    try:
        process = subprocess.Popen(
            step.command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **step.environment},
        )
    except OSError as error:
        return f"FAILED to start: {error}"
    relay = threading.Thread(target=_relay, args=(process.stdout, log), daemon=True)
    relay.start()
    try:
        status = process.wait(seconds)
        outcome = f"FAILED with status {status}" if status else "passed"
    except subprocess.TimeoutExpired:
        outcome = "CUT OFF"
    finally:
        survivors = _end_descendants()
        relay.join(1)
    return f"{outcome}, but processes {survivors} CANNOT BE KILLED" if survivors else outcome


def _relay(output, log):
    with output:
        while data := output.read1():
            _show(log, data)


def _show(log, data):
    log.write(data)
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _adopt_orphans():
    """Ranks have sessions of their own, so killing a process group would miss them."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "this process cannot adopt orphans")


def _end_descendants():
    """A killed child's own become ours. Returns the ids of any that a stuck driver keeps alive."""
    give_up = time.monotonic() + _SECONDS_TO_DIE
    while (alive := list(_children())) and time.monotonic() < give_up:
        for child in alive:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, os.WNOHANG)
        time.sleep(0.01)
    return alive


def _children():
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended
            _, parent, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                yield int(process.name)
