"""Takes a step's routed experts off the device, for the slots that asked for them."""

from collections.abc import Iterator, Sequence

from paceline.kernels.interface.backend import Backend
from paceline.proto.protocol.routes import id_type
from paceline.proto.wire_pb2 import Outcome, Verify
from paceline.worker.model.routing_log import RoutingLog
from paceline.worker.step.slots import SlotSpan


class StepRoutes:
    """Made right after the step's pass. It does not wait for the device until `add_to`."""

    def __init__(
        self, backend: Backend, log: RoutingLog, verify: Verify, spans: Sequence[SlotSpan]
    ) -> None:
        self._verify, self._type = verify, id_type(log.shape)
        self._wanted = [at for at, span in enumerate(spans) if span[0].wants_routes]
        rows = list(_rows_of_spans(verify)) if self._wanted else []
        # Copies, since a fed step's pass comes before these are read.
        copies = [log.rows[rows[at]].clone() for at in self._wanted]
        self._download = backend.download(copies) if copies else None

    def add_to(self, outcomes: Sequence[Outcome]) -> None:
        """Only of committed rows, which leaves out rejected drafts."""
        for at, rows in zip(
            self._wanted, self._download.get() if self._download else (), strict=True
        ):
            outcome = outcomes[at]
            outcome.routed_from = self._verify.spans[at].position
            outcome.routed_experts = rows[: outcome.committed_rows].astype(self._type).tobytes()


def _rows_of_spans(verify: Verify) -> Iterator[slice]:
    """Among the rows of all the ranks. With a bucket, each rank's are padded to it."""
    start = 0
    for span in verify.spans:
        start = max(start, span.home * verify.bucket)
        yield slice(start, start + span.width)
        start += span.width
