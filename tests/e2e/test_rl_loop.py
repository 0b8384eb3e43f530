import os
import subprocess
import sys
from pathlib import Path

from tests.support.clusters import running_cluster

EXAMPLE = Path(__file__).parents[2] / "examples" / "rl_loop.py"


def test_the_example_ends_with_new_weights(granite, tmp_path):
    flags = {"enable_training_routes": True, "enable_return_routed_experts": True}
    with running_cluster(granite, api_key="other", admin_key="key", **flags) as server:
        command = [sys.executable, EXAMPLE, granite, tmp_path / "new", "--url", server.url]
        environment = os.environ | {"VLLM_API_KEY": "key", "no_proxy": "*"}
        output = subprocess.check_output(command, env=environment, text=True, timeout=100)
    fingerprints = {line for line in output.splitlines() if line.startswith("fingerprint")}
    assert (len(fingerprints), output.count("experts (")) == (2, 8)
