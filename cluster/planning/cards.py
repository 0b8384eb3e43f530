"""Cards by name, for sizing a model on a machine that has none."""

import re
from typing import NamedTuple

from paceline.cluster.planning.gpus import Gpu
from paceline.proto.system.errors import StartupError


class Card(NamedTuple):
    gpu: Gpu  # with about the memory that CUDA reports
    sold_gigabytes: int


def _card(name: str, sold: int, gigabytes: float, capability: int) -> Card:
    return Card(Gpu(f"NVIDIA {name}", round(gigabytes * 1e9), capability), sold)


CARDS = {
    "H100": _card("H100 80GB HBM3", 80, 85.0, 90),
    "H100-NVL": _card("H100 NVL", 94, 99.9, 90),
    "H200": _card("H200", 141, 150.1, 90),
    "H800": _card("H800", 80, 85.0, 90),
    "H20": _card("H20", 96, 102.0, 90),
    "GH200": _card("GH200", 96, 101.4, 90),
    "B200": _card("B200", 180, 191.5, 100),
    "GB200": _card("GB200", 186, 197.5, 100),
    "B300": _card("B300", 270, 287.4, 103),
    "A100": _card("A100 80GB", 80, 85.0, 80),
    "A100-40GB": _card("A100 40GB", 40, 42.3, 80),
    "A10": _card("A10", 24, 23.6, 86),
    "A10G": _card("A10G", 24, 23.6, 86),
    "L4": _card("L4", 24, 23.6, 89),
    "L40S": _card("L40S", 48, 47.6, 89),
    "RTX-4090": _card("GeForce RTX 4090", 24, 25.2, 89),
    "RTX-5090": _card("GeForce RTX 5090", 32, 33.6, 120),
    "RTX-PRO-6000": _card("RTX PRO 6000", 96, 101.9, 120),
}
# What drivers and clouds add to a name, and which leaves its memory as it is.
_DECORATION = re.compile(r"nvidia|geforce|pcie|sxm\d?|hbm\de?|[\W_]")
_OLDEST_CAPABILITY = 80


def card_named(name: str) -> Card:
    """A name may be as nvidia-smi gives it. A size, such as 48GB, stands for any other card."""
    if size := re.fullmatch(r"([1-9]\d{0,3}) ?GB?", name.strip(), re.IGNORECASE):
        gigabytes = int(size[1])
        return Card(Gpu(f"GPU of {gigabytes} GB", gigabytes * 10**9, _OLDEST_CAPABILITY), gigabytes)
    for short, card in CARDS.items():
        if _plain(name) in (_plain(short), f"{_plain(short)}{card.sold_gigabytes}gb"):
            return card
    raise StartupError(f"--gpu {name:.40}: give one of {', '.join(CARDS)}, or a size such as 48GB")


def _plain(name: str) -> str:
    return _DECORATION.sub("", name.lower())
