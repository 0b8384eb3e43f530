"""Whether a model fits this machine, and with what limits."""

from paceline.cluster.doctor.printing import gigabytes, heading, line
from paceline.cluster.planning.forecast import H100, Fit, Forecast
from paceline.cluster.planning.hardware import choose_hardware
from paceline.cluster.planning.settings import Settings
from paceline.proto.control_pb2 import Limits
from paceline.proto.protocol.windows import most_long_sequences
from paceline.proto.system.errors import StartupError

_USUAL_CONTEXT = 32768


def show_fit(model: str, forecast: Forecast, settings: Settings) -> None:
    """Raises the reason if it does not."""
    spec, drafter = forecast.spec, forecast.drafter
    heading(f"Model {model}")
    kind = "16-bit" if spec.weights.name == "none" else spec.weights.name
    line("weights", f"{gigabytes(spec.weight_bytes(1))}, {kind}")
    if drafter:
        size = gigabytes(drafter.weight_bytes(1))
        line("drafter", f"{drafter.kind}, {size}, which --speculate ngram would save")
    line("80 GB cards", _describe_fewest(fewest := forecast.on_fewest(H100)))
    if fewest and fewest.context < (usual := min(_USUAL_CONTEXT, fewest.limits.max_model_len)):
        roomy = forecast.on_fewest(H100, usual)
        line("", f"for a context of {usual:,}: {_describe_fewest(roomy)}")
    try:
        hardware = choose_hardware(settings)
        fit = forecast.fit(hardware)
    except StartupError as error:
        line("fits here", f"no: {str(error).removeprefix('the model does not fit: ')}")
        raise
    limits, budget = fit.limits, fit.budget
    line(
        "fits here", "yes, by an estimate; the ranks measure their room" if hardware.gpu else "yes"
    )
    line("ranks", f"{limits.ranks}, on {hardware.gpu.name if hardware.gpu else 'the CPU'}")
    uses = {
        "weights": budget.weights,
        "windows" if limits.window_blocks else "state": budget.state,
        "to run": budget.running,
        "codec": budget.codec,
        "KV": fit.kv_tokens * budget.token_bytes,
    }
    spent = ", ".join(f"{use} {size / 1e9:.1f}" for use, size in uses.items() if size)
    line("each rank", f"{spent}, of {gigabytes(budget.usable)}")
    line("sequences", _describe_sequences(limits))
    line("KV tokens", f"{fit.kv_tokens:,} on each rank")
    line("context", f"{fit.context:,} of the model's {spec.context:,}")


def _describe_sequences(limits: Limits) -> str:
    most, long = limits.max_num_seqs, most_long_sequences(limits)
    return f"{most:,}" if long == most else f"{long:,} that may fill a window, or {most:,} short"


def _describe_fewest(fit: Fit | None) -> str:
    if fit is None:
        return "no number of them holds it with these flags"
    return (
        f"{fit.limits.ranks} at the fewest, with {most_long_sequences(fit.limits):,} sequences, "
        f"{fit.kv_tokens:,} KV tokens on each and a context of {fit.context:,}"
    )
