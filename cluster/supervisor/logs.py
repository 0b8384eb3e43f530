"""Writes logs to standard error: one line for each event, as key=value pairs or as JSON.

Invariant: logging never blocks. Lines that nobody reads are dropped once the queue is full.
"""

import json
import logging
import re
import sys
from contextlib import suppress
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener
from queue import Full, Queue

from paceline.proto.control_pb2 import Logging

_MOST_QUEUED = 10_000
_FLUSH_SECONDS = 1
_NOT_EXTRA = {*vars(logging.makeLogRecord({})), "message", "color_message"}
_BARE = re.compile(r"[\w.:/+-]+", re.ASCII)


def start_logging(process: str, settings: Logging) -> None:
    """Takes over this process's logging. Other libraries are heard only when they warn."""
    records = Queue[logging.LogRecord](_MOST_QUEUED)
    handler = _DroppingHandler(records)
    handler.setFormatter(_LineFormatter(process, as_json=settings.json))
    _Writer(records).start()
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("paceline").setLevel(settings.level.upper() or logging.WARNING)
    logging.captureWarnings(True)


def flush_logs() -> None:
    for handler in logging.root.handlers:
        handler.flush()


class _LineFormatter(logging.Formatter):
    def __init__(self, process: str, *, as_json: bool) -> None:
        super().__init__()
        self._process, self._as_json = process, as_json

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _NOT_EXTRA},
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(fields, default=str)
        return " ".join(f"{name}={_quoted(str(value))}" for name, value in fields.items())


def _quoted(text: str) -> str:
    return text if _BARE.fullmatch(text) else json.dumps(text)


class _DroppingHandler(QueueHandler):
    queue: Queue[logging.LogRecord]

    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(Full):
            super().enqueue(record)

    def flush(self) -> None:
        """Waits as `Queue.join` does, but gives up if nobody reads standard error."""
        with (done := self.queue.all_tasks_done):
            done.wait_for(lambda: not self.queue.unfinished_tasks, _FLUSH_SECONDS)


class _Writer(QueueListener):
    def handle(self, record: logging.LogRecord) -> None:
        # A StreamHandler would hold its lock while blocked, and the process could never exit.
        with suppress(OSError, ValueError):
            sys.stderr.write(f"{record.msg}\n")
            sys.stderr.flush()
