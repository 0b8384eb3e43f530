from typing import Annotated, Any

import typer

from paceline.cluster.cli.options import read_settings
from paceline.cluster.cli.settings_flags import with_settings_flags
from paceline.cluster.cli.text_input import BadInput
from paceline.cluster.doctor.fit import size_for_cards
from paceline.cluster.planning.cards import card_named
from paceline.cluster.planning.settings import Settings


@with_settings_flags(*Settings.model_fields)
def doctor(
    model: Annotated[
        str | None,
        typer.Argument(help="A hub id, or a folder with a config.json. No weights are downloaded."),
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Only size MODEL, for cards that need not be here: H200, B200, or as in 48GB.",
        ),
    ] = None,
    proof: Annotated[bool, typer.Option(help="Prove the kernels, which takes a while.")] = True,
    **flags: Any,
) -> None:
    """Describe this machine, prove that its kernels are exact, and say whether MODEL fits.

    It takes every flag that `paceline serve` takes, so that a launch line can be pasted.
    """
    settings = read_settings(**flags)
    if gpu is None:
        from paceline.cluster.doctor.examination import examine  # nothing else here needs torch

        examine(model, settings, proof=proof)
    elif model is None:
        raise BadInput("--gpu needs a MODEL to size")
    else:
        size_for_cards(model, settings, card_named(gpu))
