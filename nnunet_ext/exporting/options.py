"""The options of `export`."""

from typing import Annotated, Self

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression
from pydantic import BeforeValidator, model_validator

from nnunet_ext.errors import UserError
from nnunet_ext.options.model import Option, Options
from nnunet_ext.options.shared import MODEL_HELP, OUTPUT_FLAGS, FoldsToUse
from nnunet_ext.options.values import ModelName, OnePath, OptionalPath
from nnunet_ext.slides.options import Mpp

# QuPath opens no package without a licence, and bioimage.io takes only SPDX's. Of the usual ones, this grants least.
LICENCE = "CC-BY-NC-ND-4.0"


def _as_licence(value: str) -> str:
    try:
        return canonicalize_license_expression(str(value))
    except InvalidLicenseExpression as error:
        raise ValueError("it should be a name from spdx.org/licenses, such as CC-BY-4.0, or LicenseRef-NAME") from error


class ModelToExport(Options):
    """What `export` and `distill` read and write."""

    positional = ("model", "output")
    model: Annotated[ModelName, Option(MODEL_HELP, "MODEL", is_argument=True)]
    output: Annotated[OnePath, Option("A new folder.", "DIR", OUTPUT_FLAGS)]
    folds: FoldsToUse = ()


class ExportOptions(ModelToExport):
    """The options of `export`."""

    model_mpp: Annotated[Mpp, Option("The resolution to record, as 0.5 or 1.88x1.26.", "MPP")] = None
    model_profile: Annotated[
        OptionalPath, Option("One of its training slides, whose colour profile is to be recorded.", "SLIDE")
    ] = None
    qupath: Annotated[bool, Option("Add the folder qupath, for QuPath's bioimage.io extension.")] = False
    licence: Annotated[
        str | None,
        BeforeValidator(_as_licence),
        Option(f"The licence which that folder must state, by its SPDX name. The default is {LICENCE}.", "NAME"),
    ] = None

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.licence and not self.qupath:
            raise UserError("--licence is for QuPath's package. Add --qupath, or leave it out.")
        return self
