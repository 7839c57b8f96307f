"""The options of `view`."""

from typing import Annotated

from pydantic import Field

from nnunet_ext.options.model import Option, Options
from nnunet_ext.options.values import OnePath, Paths


class ViewOptions(Options):
    """The options of `view`."""

    positional = ("folder",)
    folder: Annotated[OnePath, Option("The folder that `segment` wrote.", "DIR", is_argument=True)]
    slides: Annotated[Paths, Option("Where to look for slides that have moved. Repeatable.", "FOLDER")] = ()
    port: Annotated[int | None, Field(ge=0, le=65535), Option("The port to serve on. The default is any free one.")] = (
        None
    )
    browser: Annotated[bool, Option("Open the address in a browser. That is the default.")] = True
