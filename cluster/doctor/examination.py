"""`paceline doctor`: the machine, then the model, then the promise."""

from collections.abc import Iterator
from contextlib import contextmanager

from paceline.cluster.doctor.fit import show_fit, show_flags
from paceline.cluster.doctor.machine import show_machine
from paceline.cluster.doctor.promise import prove_promise
from paceline.cluster.planning.forecast import Forecast
from paceline.cluster.planning.settings import Settings
from paceline.proto.system.errors import StartupError


def examine(model: str | None, settings: Settings, *, proof: bool) -> None:
    """Raises every cause at the end. Only a model that cannot be read ends it early."""
    causes: list[str] = []

    @contextmanager
    def going_on() -> Iterator[None]:
        try:
            yield
        except StartupError as error:
            causes.append(str(error))

    show_machine()
    show_flags(settings)
    if model is not None:
        forecast = Forecast(model, settings)
        with going_on():
            show_fit(model, forecast, settings)
    if proof:
        with going_on():
            prove_promise(settings)
    if causes:
        raise StartupError("; also, ".join(dict.fromkeys(causes)))
    if proof:
        print(f"ok: this machine keeps the promise{f', and holds {model}' if model else ''}")
    else:
        print(f"ok: {f'this machine holds {model}; ' if model else ''}the kernels were not tried")
