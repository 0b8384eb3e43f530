import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.clusters import running_cluster

EXAMPLE = Path(__file__).parents[2] / "examples" / "rl_loop.py"


def run_example(server, model, new, key):
    command = [sys.executable, EXAMPLE, model, new, "--url", server.url]
    environment = os.environ | {"PACELINE_ADMIN_KEY": key, "no_proxy": "*"}
    return subprocess.run(command, env=environment, text=True, timeout=100, capture_output=True)


def test_the_example_ends_with_new_weights(granite, tmp_path):
    flags = {"enable_training_routes": True, "enable_return_routed_experts": True}
    with running_cluster(granite, api_key="other", admin_key="key", **flags) as server:
        output = run_example(server, granite, tmp_path / "new", "key").stdout
    fingerprints = {line for line in output.splitlines() if line.startswith("fingerprint")}
    assert (len(fingerprints), output.count("experts (")) == (2, 8)


def test_it_does_without_experts_and_shows_the_servers_refusal(plain, granite, tmp_path):
    result = run_example(plain, granite, tmp_path / "new", "key")
    assert (result.stdout.count("logprob"), result.stdout.count("experts (")) == (4, 0)
    assert result.returncode == 1
    assert re.fullmatch(r"error: .*/pause\S* answered 404: .*not a route.*\n", result.stderr)
