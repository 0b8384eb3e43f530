"""Structured logs on standard error: one line for each event, as key=value pairs or as JSON.

Invariant: logging never blocks. Lines that nobody reads are dropped once the queue is full.
"""

import json
import logging
import queue
import re
import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import NoReturn

from paceline.proto.control_pb2 import Logging

_MOST_QUEUED = 10_000
_NOT_EXTRA = {*vars(logging.makeLogRecord({})), "message", "color_message"}
_BARE = re.compile(r"[\w.:/+-]+", re.ASCII)


class _Lines(logging.Handler):
    def __init__(self, process: str, as_json: bool) -> None:
        super().__init__()
        self._process, self._as_json = process, as_json
        self._lines: queue.Queue[str] = queue.Queue(_MOST_QUEUED)
        threading.Thread(target=self._write, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(self.format(record))

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _NOT_EXTRA},
        }
        if record.exc_info:
            fields["traceback"] = logging.Formatter().formatException(record.exc_info)
        if self._as_json:
            return json.dumps(fields, default=str)
        texts = {name: str(value) for name, value in fields.items()}
        return " ".join(
            f"{k}={v if _BARE.fullmatch(v) else json.dumps(v)}" for k, v in texts.items()
        )

    def flush(self) -> None:
        give_up = time.monotonic() + 1
        while self._lines.unfinished_tasks and time.monotonic() < give_up:
            time.sleep(0.005)

    def _write(self) -> NoReturn:
        while True:
            line = self._lines.get()
            with suppress(OSError, ValueError):
                sys.stderr.write(line + "\n")
                sys.stderr.flush()
            self._lines.task_done()


def start_logging(process: str, settings: Logging) -> None:
    """Other libraries are heard only when they warn."""
    logging.basicConfig(handlers=[_Lines(process, settings.json)], force=True)
    logging.getLogger("paceline").setLevel(settings.level.upper() or logging.WARNING)
    logging.captureWarnings(True)


def flush_logs() -> None:
    for handler in logging.root.handlers:
        handler.flush()
