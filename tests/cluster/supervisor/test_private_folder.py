"""What is left under TMPDIR when a node is killed."""

import os
import signal
import tempfile
from pathlib import Path

from paceline.cluster.supervisor.private_folder import private_folder
from tests.support.clusters import wait_until
from tests.support.servers import SECRET, free_port, serve


def test_a_killed_follower_leaves_no_folder_even_with_no_ranks(granite):
    group = "--nodes", 2, "--node-index", 1, "--ranks", 2, "--leader", f"127.0.0.1:{free_port()}"
    with serve(granite, *group, PACELINE_CLUSTER_SECRET=SECRET) as follower:
        temporary = Path(follower.process.environ()["TMPDIR"])
        wait_until(lambda: list(temporary.glob("paceline-*/model/config.json")))
        os.killpg(follower.process.pid, signal.SIGKILL)
        wait_until(lambda: not list(temporary.glob("paceline-*")))
        follower.status()


def test_a_start_removes_abandoned_folders_and_no_others(monkeypatch):
    with tempfile.TemporaryDirectory() as parent:
        monkeypatch.setattr(tempfile, "tempdir", parent)
        with private_folder() as in_use:
            (mark,) = in_use.iterdir()
            held = {"abandoned": mark.name, "models": "config.json", "remote": f"{mark.name}2"}
            for name, file in held.items():
                (folder := Path(parent, f"paceline-{name}")).mkdir()
                (folder / file).touch()
            with private_folder() as new:
                left = {each.name for each in Path(parent).iterdir()}
        assert left == {in_use.name, new.name, "paceline-models", "paceline-remote"}
