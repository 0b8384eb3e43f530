"""The names that the chart checks `flags` against. After a change of the flags, run:

python -m tests.deploy.chart_flags
"""

from pathlib import Path

import yaml

from paceline.cluster.planning.vllm.table import INSTEAD, RENAMED
from paceline.cluster.planning.vllm.translation import ACCEPTED

FILE = Path(__file__).parents[2] / "deploy/helm/paceline/files/flags.yaml"
_HEADER = "# Written by `python -m tests.deploy.chart_flags`.\n"
_GROUP = "the chart sets it from nodes"
_OWNED = {
    "model": "set model",
    "api_key": "name a Secret in secrets.apiKey, or set serveWithoutKey",
    "admin_key": "name a Secret in secrets.adminKey",
    "cluster_secret": "name a Secret in secrets.cluster",
    "hf_token": "name a Secret in secrets.hubToken",
    **dict.fromkeys(["tls_cert", "tls_key"], "name a Secret in secrets.tls"),
    "http_port": "set service.httpPort",
    "grpc_port": "set service.grpcPort",
    "drain_timeout": "set drainSeconds",
    **dict.fromkeys(["nodes", "node_index", "leader", "master_addr", "master_port"], _GROUP),
    **dict.fromkeys(["data_parallel_address", "data_parallel_rpc_port"], _GROUP),
    **dict.fromkeys(["data_parallel_size_local", "data_parallel_start_rank"], _GROUP),
}


def accepted():
    """Every name that `paceline serve` takes."""
    return {*ACCEPTED, "config"}


def as_text():
    def dashed(name):
        return name.replace("_", "-")

    owned = _OWNED | {theirs: _OWNED[ours] for theirs, ours in RENAMED.items() if ours in _OWNED}
    lists = {
        "owned": {dashed(name): advice for name, advice in owned.items()},
        "refused": {dashed(name): INSTEAD[name] for name in INSTEAD.keys() - owned.keys()},
        "accepted": sorted(map(dashed, accepted() - owned.keys())),
    }
    return _HEADER + yaml.safe_dump(lists, width=200)


if __name__ == "__main__":
    FILE.write_text(as_text())
