"""Builds a click command from a function that takes an option model."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, get_args, get_origin

import click

from nnunet_ext.errors import UserError
from nnunet_ext.options.functions import choices_of, model_of
from nnunet_ext.options.model import Declaration, Options
from nnunet_ext.options.values import MODEL_NAME
from nnunet_ext.runtime.slurm import Slurm

_FURTHER_ARGUMENTS = "further_arguments"
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most"}
_METAVARS: dict[Any, str] = {int: "N", float: "X"}


class ModelCommand(click.Command):
    """A command whose parameters are the options of a model, and whose help lists them by group.

    click only collects the texts. The model converts and checks them, as it does for Python callers.
    """

    def __init__(
        self,
        name: str,
        work: Callable[[Any], None],
        model: type[Options] | None = None,
        help: str | None = None,
        fixed: Mapping[str, Any] | None = None,
        hidden: Collection[str] = (),
    ) -> None:
        """`fixed` are values that this command always gives, and `hidden` the options that its help leaves out."""
        self._work, self._model, self._fixed = work, model or model_of(work), dict(fixed or {})
        declared = [each for each in self._model.declarations() if each.name not in self._fixed]
        if "slurm" in self._model.model_fields:
            declared += Slurm.declarations()
        self._declared, self._hidden = declared, hidden
        parameters = [parameter for each in declared for parameter in _parameters(each)]
        parameters.sort(key=lambda parameter: parameter.name == _FURTHER_ARGUMENTS)
        super().__init__(name, callback=self._run, params=parameters, help=help or inspect.getdoc(work))

    def _run(self, **typed: Any) -> None:
        further = typed.pop(_FURTHER_ARGUMENTS, ())
        for declared in self._declared:
            if declared.option.takes_more:
                typed[declared.name] += further
        given = {name: value for name, value in typed.items() if value not in (None, ())}
        if "slurm" in typed:
            given = _with_slurm_as_one(given)
        self._work(self._with_numbered_models_found(self._model(**given, **self._fixed)))

    def _with_numbered_models_found(self, options: Options) -> Options:
        """Says which model a dataset's number stands for, since that changes as more are trained."""
        for declared in self._declared:
            name = getattr(options, declared.name, None)
            if MODEL_NAME in declared.field.metadata and isinstance(name, str) and name.isdecimal():
                # `--help` does without what this imports.
                from nnunet_ext.models.locating import locate_model

                folder = locate_model(name)
                click.echo(f"The model {name} is {folder.absolute()}.")
                options = options.but(**{declared.name: folder})
        return options

    def sections(self) -> dict[str, list[tuple[str, str]]]:
        """The rows of the help, as how to type an option and what it does, by heading."""
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": []}
        # Within a heading, what must be given comes first.
        for declared in sorted(self._declared, key=lambda each: not each.field.is_required()):
            if declared.name not in self._hidden:
                heading = "Arguments" if declared.option.is_argument else declared.heading
                sections.setdefault(heading, []).append((_as_typed(declared), _help_of(declared)))
        return {heading: rows for heading, rows in sections.items() if rows}

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, rows in self.sections().items():
            with formatter.section(heading):
                formatter.write_dl(rows)


def _with_slurm_as_one(given: dict[str, Any]) -> dict[str, Any]:
    asked = {name: given.pop(name) for name in Slurm.model_fields if name in given}
    if not given.pop("slurm", False):
        if asked:
            raise UserError(f"--{next(iter(asked)).replace('_', '-')} is for Slurm. Add --slurm, or leave it out.")
        return given
    if given.get("device") == "cpu":
        asked.setdefault("gpus", 0)
    return given | {"slurm": Slurm(**asked)}


def _types_of(declared: Declaration) -> tuple[Any, ...]:
    return get_args(declared.field.annotation) or (declared.field.annotation,)


def _is_switch(declared: Declaration) -> bool:
    return _types_of(declared)[0] in (bool, Slurm)


def _is_required(declared: Declaration) -> bool:
    return declared.field.is_required() or declared.option.is_required


def _switch(declared: Declaration) -> str:
    """A switch that is not simply off by default can be turned off too."""
    flag = declared.flags[0]
    is_off = declared.field.default is False or _types_of(declared)[0] is Slurm
    return flag if is_off else f"{flag} / --no-{flag[2:]}"


def _parameters(declared: Declaration) -> list[click.Parameter]:
    name, option, is_required = declared.name, declared.option, _is_required(declared)
    is_several = get_origin(declared.field.annotation) is tuple
    if option.is_argument:
        shown = (option.metavar if is_required else f"[{option.metavar}]") or ""
        count = -1 if is_several else 1
        return [click.Argument([name], is_required, nargs=count, metavar=shown + "..." * is_several)]
    if _is_switch(declared):
        return [click.Option([_switch(declared), name], is_flag=True, default=None)]
    own = click.Option([*declared.flags, name], required=is_required, multiple=is_several)
    further = click.Argument([_FURTHER_ARGUMENTS], nargs=-1, metavar=f"[{option.metavar}]...")
    return [own, further] if option.takes_more else [own]


def _as_typed(declared: Declaration) -> str:
    if _is_switch(declared):
        return _switch(declared)
    choices = "|".join(choices_of(declared.field.annotation))
    value = declared.option.metavar or choices or _METAVARS.get(_types_of(declared)[0], "TEXT")
    return value if declared.option.is_argument else f"{', '.join(declared.flags)} {value}"


def _help_of(declared: Declaration) -> str:
    field, notes = declared.field, []
    if _is_required(declared):
        notes.append("required")
    elif field.default not in (None, ()) and not _is_switch(declared):
        notes.append(f"default {field.default}")
    for marker in field.metadata:
        notes += [f"{words} {getattr(marker, bound):g}" for bound, words in _BOUNDS.items() if hasattr(marker, bound)]
    return f"{declared.option.help} [{', '.join(notes)}]" if notes else declared.option.help
