"""All that a frontend sees of the core: submit, abort, a stream of token updates, and status.

Only plain data crosses, which `request.py` and `updates.py` define. To serve a prompt:

    with client.reserve(len(choices)) as reservation:
        ticket = reservation.seat(choices)
        ticket.submit(listener, arrived)
        ...  # The listener hears each step's tokens. Leaving the block aborts what still runs.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from paceline.proto.control_pb2 import Limits, Model, Reloaded
from paceline.proto.inference_pb2 import RankInfo
from paceline.router.core.engine_core import EngineCore
from paceline.router.core.jobs import Job, Party
from paceline.router.core.training import PauseMode
from paceline.router.errors import RequestError
from paceline.router.request import Request
from paceline.router.updates import ChoiceStatistics, Ending, Listener, Load

__all__ = ["CoreClient", "PauseMode", "Reservation", "Ticket"]


class Ticket:
    """A frontend's hold on one prompt and its choices."""

    def __init__(self, core: EngineCore, job: Job) -> None:
        self._core, self._job = core, job

    def submit(self, listener: Listener, arrived: float) -> None:
        """Queues the prompt. `listener` hears of it from now until the reservation ends."""
        self._job.start(listener, arrived, self._core.status.fingerprint)

    def trim(self, choice: int, length: int, ending: Ending) -> None:
        """Ends one choice after its first `length` tokens, as a stop string does."""
        self._job.trim(choice, length, ending)

    def abort(self) -> None:
        """Ends every choice, with no further word to the listener."""
        self._job.stop()

    def close(self, error: RequestError | None, *, owes_audio: bool) -> None:
        """Aborts what still runs, and tells the metrics how the request ended. Call it once."""
        self._job.stop()
        for sequence in self._job.sequences:
            self._core.metrics.observe_close(sequence, error, owes_audio=owes_audio)

    def statistics(self, choice: int) -> ChoiceStatistics:
        return self._job.sequences[choice].statistics()

    def tokens(self, choice: int) -> list[int]:
        """Returns all that a choice has generated so far."""
        sequence = self._job.sequences[choice]
        return sequence.tokens[len(sequence.request.prompt) :]


class Reservation:
    """One request's places in the queue, which it holds while its prompts are prepared."""

    def __init__(self, core: EngineCore, party: Party) -> None:
        self._core, self._party = core, party

    def seat(self, choices: list[Request]) -> Ticket:
        """Adds one prompt's choices, or refuses them if too many tokens would wait."""
        return Ticket(self._core, self._core.room.seat(self._party, choices))


class CoreClient:
    """The core, as a frontend in the same process reaches it."""

    def __init__(self, core: EngineCore) -> None:
        self._core, self._status = core, core.status

    @contextmanager
    def reserve(self, choices: int) -> Iterator[Reservation]:
        """Holds places for a request, or refuses it if the server is closed or full."""
        self._status.check_open()
        with self._core.room.party(choices) as party:
            yield Reservation(self._core, party)

    def count_refusal(self, error: RequestError) -> None:
        self._core.metrics.observe_refusal(error)

    # These only read.

    @property
    def model(self) -> Model:
        return self._status.model

    @property
    def limits(self) -> Limits:
        """Its `kv_blocks` may be 0 until the ranks have sized the pool."""
        return self._core.limits

    @property
    def ranks(self) -> list[RankInfo]:
        return list(self._status.ranks)

    @property
    def fingerprint(self) -> str:
        return self._status.fingerprint

    @property
    def build(self) -> dict[str, str]:
        """The version, the model's revision and its quantization."""
        return self._status.build

    @property
    def ready(self) -> bool:
        return self._status.ready

    @property
    def draining(self) -> bool:
        return self._status.draining

    @property
    def health(self) -> str:
        """This is "ok", or a word or two on why the server is not ready."""
        return self._status.describe()

    @property
    def is_paused(self) -> bool:
        return self._core.pauser.is_paused

    @property
    def weight_version(self) -> str | None:
        return self._core.reloads.weight_version

    def load(self) -> Load:
        return self._core.scheduler.load()

    def render_metrics(self) -> bytes:
        return self._core.metrics.render()

    # These are a trainer's.

    async def pause(self, mode: PauseMode, *, clear_cache: bool) -> None:
        self._status.check_open()
        await self._core.pauser.pause(mode, clear_cache=clear_cache)

    def resume(self) -> None:
        self._core.pauser.resume()

    async def reset_caches(self, *, even_if_running: bool) -> bool:
        """Returns whether it did."""
        return await self._core.pauser.reset_caches(even_if_running=even_if_running)

    async def reload(self, folder: str, weight_version: str | None) -> Reloaded:
        self._status.check_open()
        return await self._core.reloads.reload(folder, weight_version)
