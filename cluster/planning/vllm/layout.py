"""From vLLM's parallel sizes to ranks and nodes, and to limits that count all the ranks."""

from collections.abc import Mapping
from typing import Any

from paceline.cluster.planning.settings import MOST_SEQUENCES, Remark
from paceline.cluster.planning.vllm.values import Outcome, Refused, count
from paceline.proto.system.network import join_address

_SIZES = "tensor_parallel_size", "data_parallel_size"
_SHARES = "data_parallel_size_local", "data_parallel_start_rank"
_ADDRESSES = {"master_addr": "master_port", "data_parallel_address": "data_parallel_rpc_port"}
# In vLLM each counts one data-parallel rank's, and the second of a pair tightens the first.
_SEQUENCES = "max_num_seqs", "max_num_active_seqs"
_ROWS = "max_num_batched_tokens", "max_num_scheduled_tokens"
# One home may get all of a step's rows, so every rank keeps memory back for the total. For
# DeepSeek-V3 that is 12 GB at this size, and 59 GB at eight times it.
_MOST_MULTIPLIED_ROWS = 8192
LAYOUT_FLAGS = (*_SIZES, *_SHARES, *_ADDRESSES, *_ADDRESSES.values(), *_SEQUENCES, *_ROWS)


def read_layout(name: str, flags: Mapping[str, Any]) -> Outcome:
    """What one of LAYOUT_FLAGS comes to, given the others."""
    if name in _SIZES:
        return _ranks(flags)
    if name in _SHARES:
        return _nodes(flags)
    if name in _SEQUENCES:
        return _for_all_ranks(name, _SEQUENCES, MOST_SEQUENCES, flags)
    if name in _ROWS:
        return _for_all_ranks(name, _ROWS, _MOST_MULTIPLIED_ROWS, flags)
    return _leader(name, flags)


def _size(flags: Mapping[str, Any], name: str) -> int:
    """1 if it is absent or faulty, as a faulty one is refused under its own name."""
    try:
        return count(flags.get(name)) or 1
    except Refused:
        return 1


def _ranks(flags: Mapping[str, Any]) -> Outcome:
    tensor, data = (count(flags.get(each) or 1) for each in _SIZES)
    if str(flags.get("ranks") or tensor * data) != str(tensor * data):
        raise Refused(f"it means --ranks {tensor * data}, and --ranks differs")
    meaning = f"means --ranks {tensor * data}; they share out the experts, and each holds the rest"
    return Outcome({"ranks": tensor * data}, Remark(meaning))


def _nodes(flags: Mapping[str, Any]) -> Outcome:
    total = _size(flags, "data_parallel_size")
    local = count(flags.get("data_parallel_size_local", total))
    first = count(flags.get("data_parallel_start_rank", 0))
    if not local or total % local or first % local:
        raise Refused("every node, the first too, runs an equal share of --data-parallel-size")
    nodes, index = total // local, first // local
    if nodes == 1 and not index:
        return Outcome({}, Remark("all the ranks are on this node"))
    meaning = f"means --nodes {nodes} --node-index {index}"
    return Outcome({"nodes": nodes, "node_index": index}, Remark(meaning))


def _leader(name: str, flags: Mapping[str, Any]) -> Outcome:
    host_flag, port_flag = next(pair for pair in _ADDRESSES.items() if name in pair)
    if not (host := flags.get(host_flag)):
        return Outcome({}, Remark("no effect without the leader's address", warns=True))
    port = flags.get(port_flag)
    return Outcome({"leader": join_address(str(host), count(port)) if port else host})


def _for_all_ranks(
    name: str, pair: tuple[str, str], most: int, flags: Mapping[str, Any]
) -> Outcome:
    field, replicas = pair[0], _size(flags, "data_parallel_size")
    each = min(count(flags[given]) for given in pair if given in flags)
    if replicas == 1 and name == field:
        return Outcome({field: each})
    total = max(min(each * replicas, most), each)
    is_cut = total < each * replicas
    how = "is cut to" if is_cut else "makes"
    meaning = f"{each} for each of {replicas} data-parallel rank(s) {how} {total} in all"
    return Outcome({field: total}, Remark(meaning, warns=is_cut))
