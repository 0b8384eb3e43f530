"""Fits the settings to the model and the machine, and refuses what cannot work."""

import sys

from paceline.cluster.planning.drafter_source import choose_drafter
from paceline.cluster.planning.gpus import count_gpus
from paceline.cluster.planning.model_source import describe_model, fetch_description, fetch_weights
from paceline.cluster.planning.resources import share_cores, usable_cores, usable_memory
from paceline.cluster.planning.settings import (
    DeviceKind,
    LoadFormat,
    Settings,
    Speculation,
)
from paceline.cluster.planning.topology import check_topology
from paceline.kernels.interface.sizes import BLOCK_ROWS
from paceline.proto.control_pb2 import Launch, Limits, RankRole, RouterRole
from paceline.proto.system.errors import StartupError
from paceline.worker.spec.caches import CachePlan
from paceline.worker.spec.drafters.drafter import DrafterSpec
from paceline.worker.spec.drafters.registry import read_drafter
from paceline.worker.spec.families.registry import read_config
from paceline.worker.spec.model import ModelSpec
from paceline.worker.spec.quantization import ROUNDINGS
from paceline.worker.spec.shards import has_half_weights, locate_tensors

_DEFAULT_SEQUENCES = {DeviceKind.CPU: 64, DeviceKind.CUDA: 256}
_DEFAULT_STEP_ROWS = {DeviceKind.CPU: 512, DeviceKind.CUDA: 4096}
# On a GPU, a few rows wake nearly as many experts as hundreds do, and take as long.
_LEAST_CHUNK_ROWS = {DeviceKind.CPU: 4, DeviceKind.CUDA: 512}
_DEFAULT_STEP_SECONDS = {DeviceKind.CPU: 300, DeviceKind.CUDA: 60}
_STATE_BYTES = 4 << 30  # by default, a rank's recurrent state and its snapshots fit in this
_RANK_RUNTIME_BYTES = 400 << 20
_KV_SHARE_OF_SPARE_MEMORY = 0.4
_CODEC_COMMAND = sys.executable, "-P", "-m", "paceline.worker.speech.codec_process"
_CORES_PER_CODEC_THREAD = 4


def plan_launches(model: str, settings: Settings) -> list[Launch]:
    """The router's launch, then those of this node's ranks."""
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise StartupError("--tls-cert and --tls-key go together")
    check_topology(settings)
    device, own_ranks = _choose_device(settings)
    ranks = own_ranks * settings.nodes
    folder = fetch_description(model)
    spec = read_config(folder, ROUNDINGS[settings.quantization])
    limits = _fit_limits(settings, spec, device, ranks)
    text_vocabulary = spec.text_vocab_size or spec.vocab_size
    described = describe_model(settings.served_model_name or model, folder, text_vocabulary)
    described.source, described.dummy = model, settings.load_format is LoadFormat.DUMMY
    described.rounding, described.quantization = settings.quantization, spec.weights.name
    tensors = None
    if not described.dummy:
        fetch_weights(model, folder)
        tensors = locate_tensors(folder)
        described.half_weights = has_half_weights(tensors)
    drafter = choose_drafter(settings, folder, spec, tensors)
    if device is DeviceKind.CPU:  # a GPU's rank measures its own room
        extra = read_drafter(drafter, spec)
        tokens = _fit_host_pool(settings.kv_cache_tokens, spec, extra, limits, own_ranks)
        limits.kv_blocks = tokens // BLOCK_ROWS
    router = RouterRole(
        host=settings.host,
        grpc_port=settings.grpc_port,
        http_port=settings.http_port,
        prefix_cache=settings.prefix_cache,
        run_ahead=settings.run_ahead,
        pace_prefill=settings.pace_prefill,
        api_key=settings.api_key or "",
        tls_cert=settings.tls_cert or "",
        tls_key=settings.tls_key or "",
    )
    if books := spec.codebooks:
        described.speech.codebooks, described.speech.codes = books, spec.vocab_size // books
        arguments = folder, books, device, max(usable_cores() // _CORES_PER_CODEC_THREAD, 1)
        router.codec_command.extend([*_CODEC_COMMAND, *map(str, arguments)])
    shared = Launch(model=described, limits=limits, logging=settings.logging)
    launches = [Launch(router=router)]
    threads = settings.threads or max(usable_cores() // own_ranks, 1)
    for index, cores in enumerate(share_cores(own_ranks, threads)):
        role = RankRole(threads=threads, cores=cores, adaptive_drafts=settings.adaptive_drafts)
        role.rank = settings.node_index * own_ranks + index
        if device is DeviceKind.CUDA:
            role.gpu.index, role.gpu.enforce_eager = index, settings.enforce_eager
            role.gpu.memory_utilization = settings.gpu_memory_utilization
        launches.append(Launch(drafter=drafter, rank=role))
    for launch in launches:
        launch.MergeFrom(shared)
    return launches


def _choose_device(settings: Settings) -> tuple[DeviceKind, int]:
    """Also how many ranks this node has."""
    gpus = 0 if settings.device is DeviceKind.CPU else count_gpus()
    asked = (settings.ranks or 0) // settings.nodes
    if not gpus:
        if settings.device is DeviceKind.CUDA:
            raise StartupError("--device cuda: the NVIDIA driver is missing, or shows no GPU")
        return DeviceKind.CPU, asked or 1
    if asked > gpus:
        raise StartupError(
            f"--ranks {settings.ranks} is more than the {gpus} GPU(s) here, and each needs its own"
        )
    return DeviceKind.CUDA, asked or gpus


def _fit_limits(settings: Settings, spec: ModelSpec, device: DeviceKind, ranks: int) -> Limits:
    step_rows = settings.max_num_batched_tokens or _DEFAULT_STEP_ROWS[device]
    limits = Limits(
        ranks=ranks,
        block_rows=BLOCK_ROWS,
        kv_blocks=(settings.kv_cache_tokens or 0) // BLOCK_ROWS,
        max_model_len=settings.max_model_len or spec.context,
        max_num_seqs=settings.max_num_seqs or min(_DEFAULT_SEQUENCES[device], step_rows),
        max_num_batched_tokens=step_rows,
        max_drafts=0 if settings.speculate is Speculation.OFF else settings.max_drafts,
        least_chunk_rows=_LEAST_CHUNK_ROWS[device],
        max_waiting=settings.max_waiting,
        max_unread_bytes=settings.max_unread_bytes,
        step_seconds=settings.step_timeout or _DEFAULT_STEP_SECONDS[device],
    )
    if 0 < spec.experts < ranks:
        raise StartupError(f"--ranks {ranks} is more than the model's {spec.experts} experts")
    if limits.max_model_len > spec.context:
        raise StartupError(
            f"--max-model-len {limits.max_model_len} is more than the model's context, "
            f"{spec.context}"
        )
    if limits.max_num_seqs > step_rows:
        raise StartupError(
            f"--max-num-seqs {limits.max_num_seqs} is more than --max-num-batched-tokens "
            f"{step_rows}, and each sequence needs a row in every step"
        )
    if spec.codebooks:
        if settings.draft_model or settings.speculate not in (Speculation.AUTO, Speculation.OFF):
            raise StartupError(
                "a speech model has no drafts; leave out --speculate and --draft-model"
            )
        limits.max_drafts = 0
    if state_bytes := CachePlan(spec.caches).snapshot_bytes(limits.max_drafts):
        fitting = max(_STATE_BYTES // ((1 + settings.prefix_cache) * state_bytes), 1)
        limits.max_num_seqs = settings.max_num_seqs or min(limits.max_num_seqs, fitting)
        limits.snapshots = limits.max_num_seqs * settings.prefix_cache
    return limits


def _fit_host_pool(
    asked: int | None,
    spec: ModelSpec,
    drafter: DrafterSpec | None,
    limits: Limits,
    ranks: int,
) -> int:
    """For this node's `ranks`."""
    weights, memory = spec.weight_bytes(limits.ranks) * ranks // limits.ranks, usable_memory()
    weights += ranks * drafter.weight_bytes if drafter else 0
    caches = CachePlan(spec.caches, drafter.caches if drafter else ())
    to_run = _RANK_RUNTIME_BYTES + caches.fixed_bytes(limits)
    room = ((memory - weights) // ranks - to_run) // caches.token_bytes
    if room < BLOCK_ROWS / _KV_SHARE_OF_SPARE_MEMORY:
        raise StartupError(
            f"the model does not fit: {ranks} rank(s) need {weights / 1e9:.1f} GB for "
            f"weights and {ranks * to_run / 1e9:.1f} GB to run, "
            f"and {memory / 1e9:.1f} GB is free"
        )
    if asked and asked > room:
        raise StartupError(f"--kv-cache-tokens {asked} does not fit: memory has room for {room}")
    most_useful = limits.max_num_seqs * (limits.max_model_len + BLOCK_ROWS)
    return asked or min(int(room * _KV_SHARE_OF_SPARE_MEMORY), most_useful)
