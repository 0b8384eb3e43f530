"""The MTP head on several ranks, where it is split as a layer of the model is."""

from collections.abc import Sequence

from torch import Tensor

from paceline.proto.control_pb2 import Launch
from paceline.proto.encoding import check_command
from paceline.proto.wire_pb2 import Shape, Span, VerifyCommand
from paceline.worker.config.drafters.drafter import DrafterSpec
from paceline.worker.layers.batch import RowCounts
from paceline.worker.parallel.lockstep import Lockstep
from paceline.worker.runtime.executor import Executor
from paceline.worker.runtime.model_drafter import Drafted, DraftSpan, LatestDrafts, sound_drafts
from paceline.worker.speculation.drafters.own_weights import OwnWeightsSource
from paceline.worker.speculation.drafters.shared import SharedPasses
from paceline.worker.speculation.drafters.stepwise import Mtp, draft_stepwise


class MtpExecutor:
    """Runs the head's passes on one rank, with the target's block tables."""

    def __init__(self, target: Executor, head: Mtp) -> None:
        self._target, self._head = target, head

    def fit(self, command: VerifyCommand, shape: Shape) -> None:
        command.rows.extend(shape.rows)
        command.output_rows.extend(shape.output_rows)

    def run(self, command: VerifyCommand, drafts: Tensor | None = None) -> Tensor:
        target, spans, latest = self._target, command.spans[:], None
        check_command(command)
        target.update_tables(command)
        for span in spans:
            target.check_bounds(span, span.width, [target.tables])
        if command.fed_spans:
            tokens = target.from_first_member(drafts, command.fed_spans)
            latest = LatestDrafts(command.draft_pass - 1, tokens)
        counts = RowCounts(command.rows[:], command.output_rows[:])
        return self._head.run_pass(spans, target.tables, latest, counts)


class SharedMtpSource(OwnWeightsSource):
    """Has all the ranks run each pass. The drafts stay on the devices until the last has run."""

    def __init__(
        self,
        launch: Launch,
        spec: DrafterSpec,
        executor: Executor,
        lockstep: Lockstep,
        passes: SharedPasses,
    ) -> None:
        super().__init__(launch, spec, executor, lockstep)
        self._passes = passes

    def join(self, shape: Shape) -> None:
        self._passes.join(shape)

    def draft(self, spans: Sequence[DraftSpan]) -> list[Drafted]:
        return sound_drafts(spans, draft_stepwise(self._executor.model.backend, spans, self._run))

    def _run(self, spans: Sequence[Span], latest: LatestDrafts | None) -> Tensor:
        command = VerifyCommand(spans=spans)
        if latest is None:
            command.MergeFrom(self._changes)
            return self._passes.run(command, self._passes.agree(command), 0)
        command.fed_spans = len(spans)
        shape = self._passes.agree(command)
        return self._passes.run(command, shape, latest.number + 1, latest.tokens)
