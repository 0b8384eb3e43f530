"""Logging never blocks, even when nobody reads standard error."""

import subprocess
import sys

SCRIPT = """
import logging, sys, threading
from paceline.cluster.supervisor.logs import flush_logs, start_logging
from paceline.proto.control_pb2 import Logging

class Stuck:
    opened, last, lines = threading.Event(), threading.Event(), []

    def write(self, line):
        self.opened.wait()
        self.lines.append(line)
        if "number=9999" in line:
            self.last.set()

    def flush(self):
        pass

sys.stderr = Stuck()
start_logging("rank 0", Logging(level="info"))
for number in range(12_000):
    logging.getLogger("paceline").info("100%% %s", "done", extra={"number": number})
Stuck.opened.set()
Stuck.last.wait()
flush_logs()
print(len(Stuck.lines), Stuck.lines[0], end="")
"""


def test_lines_beyond_the_queues_bound_are_dropped():
    count, _time, first = subprocess.check_output([sys.executable, "-c", SCRIPT]).split(maxsplit=2)
    assert int(count) in (10_000, 10_001)  # The writer may have taken one from the queue.
    assert first == b'level=info process="rank 0" message="100% done" number=0\n'
