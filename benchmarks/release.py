"""Times decoding, a batch and a prefill, in turns with the checkout that --released names."""

import re
import subprocess
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.checkout import COMMAND_LINE, Checkout
from benchmarks.loads import Loads
from benchmarks.rounds import compare, print_header, print_row, ratio, speed
from benchmarks.servers import Grpc

_FLAGS = (
    *("--device", "cpu", "--speculate", "off", "--no-prefix-cache", "--kv-cache-tokens", "16384"),
    *("--grpc-port", "0", "--http-port", "0", "--log-level", "warning"),
)


@contextmanager
def _serving(checkout: Checkout, options: Namespace) -> Iterator[Grpc]:
    arguments = "serve", options.model, "--threads", str(options.threads), *_FLAGS
    with checkout.python(COMMAND_LINE, *arguments, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            if not (ready := re.match(r"ready: gRPC on (\S+),", process.stdout.readline())):
                raise SystemExit("paceline serve did not start")
            yield Grpc(ready[1])
        finally:
            process.terminate()


def release(options: Namespace, loads: Loads) -> None:
    if not options.released:
        print("\nThe comparison with a release needs --released.")
        return
    released = Checkout(options.released)
    with _serving(Checkout(), options) as ours, _serving(released, options) as theirs:
        print_header("Tokens a second", "This checkout", "Released", "Ratio")
        for load in loads.decode, loads.batch, loads.prefill:
            now, before = compare({"ours": ours, "theirs": theirs}, load, options.rounds).values()
            print_row(load.name, speed(now), speed(before), ratio(now, before))
