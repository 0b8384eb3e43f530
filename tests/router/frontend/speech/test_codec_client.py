"""The watch on a codec, with a stand-in for its process."""

import sys

import uvloop

from paceline.proto.control_pb2 import Launch
from paceline.router.frontend.speech import codec_client

# It greets and then freezes. After its first life it does not even start.
STAND_IN = """
import os, sys, time
os.mkdir(sys.argv[2] + "/lived")
os.write(1, bytes(4))
time.sleep(600)
"""


def test_a_frozen_codec_is_noticed_and_one_that_stays_down_is_given_up(tmp_path, monkeypatch):
    for name in "_CHECK_EVERY_SECONDS", "_MOST_SILENT_SECONDS", "_MOST_BROKEN_SECONDS":
        monkeypatch.setattr(codec_client, name, 0.1)
    launch = Launch(model={"folder": str(tmp_path)}, limits={"step_seconds": 300})
    launch.router.codec_command.extend([sys.executable, "-c", STAND_IN])
    told = []

    async def tell(works):
        told.append(works)

    async def watch():
        client = codec_client.CodecClient(launch, "decode")
        await client.start()
        return await client.tend(tell)

    assert "down for 0.1 s: the codec cannot start" in uvloop.run(watch())
    assert (told[0], set(told[1:])) == (True, {False})
