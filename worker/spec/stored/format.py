"""What every kind of quantization_config says."""

import re
from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict

from paceline.kernels.interface.formats import INT4_GROUPS, WeightFormat, int4

_ATTENTION = re.compile(r"self_attn|\*attn")


class StoredFormat(BaseModel):
    """A key that would change the arithmetic admits only the values that its reader knows.

    A matrix's own tensors say whether it is quantised. Activations and the KV cache never are.
    """

    model_config = ConfigDict(frozen=True)

    @property
    def held_as(self) -> WeightFormat:
        raise NotImplementedError

    @property
    def exempt(self) -> Iterable[str]:
        """Names or patterns of the modules that it leaves in 16 bits."""
        return ()

    @property
    def spares_attention(self) -> bool:
        return any(map(_ATTENTION.search, self.exempt))


def int4_for(group_size: int, *, has_zeros: bool) -> WeightFormat:
    """The scale of a larger group, or with -1 of a whole row, is repeated."""
    if group_size in INT4_GROUPS:
        return int4(group_size, has_zeros=has_zeros)
    if group_size == -1 or (group_size > 0 and group_size % INT4_GROUPS[-1] == 0):
        return int4(INT4_GROUPS[-1], has_zeros=has_zeros)
    raise ValueError("a group must have 16, 32 or 64 inputs, a multiple of 128, or a whole row")


def _checked(group_size: int) -> int:
    int4_for(group_size, has_zeros=False)
    return group_size


GroupSize = Annotated[int, AfterValidator(_checked)]
