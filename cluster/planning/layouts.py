"""Chooses how the ranks split a model: as the flags ask, or else in the best way that fits."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from paceline.cluster.planning.hardware import Hardware
from paceline.cluster.planning.limits import Fit, check_flags
from paceline.cluster.planning.settings import Settings
from paceline.common.errors import StartupError
from paceline.worker.config.layout import Layout
from paceline.worker.config.model import ModelSpec

USUAL_CONTEXT = 32768  # No layout with less is chosen while another has more.

_Fitter = Callable[[Layout], Fit]  # It raises the reason if the layout does not fit.


class Choice(NamedTuple):
    """The layout that is taken, with its limits, and why it is."""

    fit: Fit
    reason: str
    warns: bool = False  # that it is not the one that was asked for, or may not fit


@dataclass(frozen=True)
class Layouts:
    """The ways in which these ranks can split this model. None changes a bit of any reply."""

    settings: Settings
    hardware: Hardware
    spec: ModelSpec

    def choose(self, fit: _Fitter) -> Choice:
        """Raises the reason if the layout cannot work, and names another if one can."""
        if asked := asked_home_ranks(self.settings, self.hardware.ranks):
            return self._as_asked(asked, fit)
        return self._best(fit)

    def _as_asked(self, home_ranks: int, fit: _Fitter) -> Choice:
        """Homes that have more members than the model has heads are cut into smaller ones."""
        layout = self._with(self.spec.home_sizes(home_ranks)[-1])
        try:
            self._require_an_expert_each(layout)
            fitted = fit(layout)
        except StartupError as error:
            raise StartupError(f"{error}{self._another_that_works(fit)}") from None
        if layout.home_ranks < home_ranks:
            heads = self.spec.most_members
            return Choice(fitted, f"-tp {home_ranks} is more than the {heads} heads", warns=True)
        if not fitted.context and (other := self._another_that_works(fit)):
            return Choice(fitted, f"the flags ask for it, but it may not fit{other}", warns=True)
        return Choice(fitted, "the flags ask for it")

    def _best(self, fit: _Fitter) -> Choice:
        if not (layouts := self._by_speed()):
            self._require_an_expert_each(self._with(1))
        smallest_homes = min(layouts, key=lambda each: each.home_ranks)
        check_flags(self.settings, self.hardware, smallest_homes, self.spec)
        fits: list[Fit] = []
        refusals: dict[int, StartupError] = {}  # by the size of a home
        for layout in layouts:
            try:
                fits.append(fit(layout))
            except StartupError as error:
                refusals[layout.home_ranks] = error
            if fits and self._has_its_whole_context(fits[-1]):
                return self._explained(fits[-1])
        if not fits:
            raise refusals[max(refusals)]  # The largest homes need the least memory.
        if not any(each.context for each in fits):  # A GPU's ranks may yet measure enough room.
            return self._explained(max(fits, key=lambda each: each.budget.kv_room))
        return self._explained(max(fits, key=self._merit))

    def _by_speed(self) -> list[Layout]:
        """Lists the layouts that the model's shape allows, the fastest first.

        A home's members gather four times a layer. Through shared memory that costs little, and
        every core then works for every stream. GPUs, and CPUs on a network, make more tokens in
        homes that are as small as can be.
        """
        every = map(self._with, self.spec.home_sizes(self.hardware.ranks))
        layouts = list(filter(self._has_experts, every))
        return layouts[::-1] if self._shares_memory else layouts

    def _has_its_whole_context(self, fit: Fit) -> bool:
        """A context past the usual one is not worth a home that gathers over a network."""
        return self._gathers_cheaply(fit.layout) and fit.context == fit.limits.max_model_len

    def _merit(self, fit: Fit) -> tuple[int, bool]:
        return min(fit.context, USUAL_CONTEXT), self._gathers_cheaply(fit.layout)

    def _gathers_cheaply(self, layout: Layout) -> bool:
        on_a_node = self.hardware.own_ranks % layout.home_ranks == 0
        has_fast_links = self._shares_memory or (on_a_node and self.hardware.gpu is not None)
        return has_fast_links or layout.home_ranks == 1

    def _explained(self, fit: Fit) -> Choice:
        layouts = self._by_speed()
        if self.hardware.ranks == 1:
            return Choice(fit, "there is one rank")
        if len(layouts) == 1:
            return Choice(fit, "the model's heads and experts allow no other")
        if fit.layout != layouts[0]:
            return Choice(fit, f"{layouts[0].flags} cannot hold the model and its whole context")
        if self._shares_memory:
            return Choice(fit, "the CPU ranks of one node are fastest in the largest homes")
        return Choice(fit, "the smallest homes make the most tokens")

    def _another_that_works(self, fit: _Fitter) -> str:
        with suppress(StartupError):
            if (other := self._best(fit).fit).context:
                return f"; {other.layout.flags} works on the same ranks"
        return ""

    def _require_an_expert_each(self, layout: Layout) -> None:
        if not self._has_experts(layout):
            experts, members = self.spec.experts, min(layout.ranks, self.spec.most_members)
            raise StartupError(
                f"{layout.ranks} ranks are more than the model's {experts} experts; "
                f"use --ranks {experts}, or slice the experts with -tp {members} alone"
            )

    def _has_experts(self, layout: Layout) -> bool:
        return layout.slices_experts or not 0 < self.spec.experts < layout.ranks

    def _with(self, home_ranks: int) -> Layout:
        ranks = self.hardware.ranks
        whole = self.settings.enable_expert_parallel or self.settings.enable_eplb
        return Layout(
            ranks, home_ranks, 1 < home_ranks == ranks and not (whole and self.spec.experts)
        )

    @property
    def _shares_memory(self) -> bool:
        return not self.hardware.gpu and self.hardware.nodes == 1


def asked_home_ranks(settings: Settings, ranks: int) -> int:
    """Returns 0 if the flags leave it open. With --ranks, one of -tp and -dp gives the other."""
    tensor, data = settings.tensor_parallel_size, settings.data_parallel_size
    if not (tensor or data):
        return 0
    home_ranks = tensor or max(ranks // (data or 1), 1)
    if home_ranks * (data or ranks // home_ranks) != ranks:
        given = " ".join(f"{flag} {n}" for flag, n in (("-tp", tensor), ("-dp", data)) if n)
        raise StartupError(
            f"{given} cannot make up the {ranks} rank(s) of --ranks {settings.ranks}; "
            f"leave out --ranks to run {(tensor or 1) * (data or 1)}"
        )
    return home_ranks
