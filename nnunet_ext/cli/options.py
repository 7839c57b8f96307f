"""Options that several commands share."""

from typing import Annotated

import typer

DatasetId = Annotated[
    int, typer.Option("-d", "--dataset", metavar="ID", help="nnU-Net's dataset ID, from 1 to 999.")
]
Device = Annotated[
    str | None, typer.Option(help="cuda, mps or cpu. The default is the first that is present.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the recipe. Repeatable."),
]
