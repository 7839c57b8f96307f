"""Options that several commands share."""

from typing import Annotated

import typer

DatasetId = Annotated[int, typer.Option("-d", "--dataset", metavar="ID", help="nnU-Net's dataset ID, from 1 to 999.")]
Device = Annotated[str | None, typer.Option(help="cuda, mps or cpu. The default is the first that is present.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the recipe. Repeatable."),
]
Labels = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUE", help="What an annotation class is: a label number, ignore, roi or skip. Repeatable."
    ),
]
SlideMpp = Annotated[float | None, typer.Option(help="Micrometres per level-0 pixel, for slides that record none.")]
Workers = Annotated[int | None, typer.Option(min=1, help="Slides at a time. The default suits the machine.")]
