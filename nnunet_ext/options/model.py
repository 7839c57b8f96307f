"""The base of all option models, and the errors that their checks raise."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from nnunet_ext.errors import OptionError, UserError

Group = TypeVar("Group", bound="Options")


@dataclass(frozen=True)
class Option:
    """Offers a field to users. Its keyword and its flag follow from the field's name, unless they are given here.

    The other arguments concern the command line alone. There an `is_argument` has no flag, an option that
    `takes_more` gets the command's further arguments too, and one that `is_required` has no default.
    """

    help: str
    metavar: str | None = None
    flags: tuple[str, ...] = ()
    keyword: str | None = None
    is_argument: bool = False
    takes_more: bool = False
    is_required: bool = False


@dataclass(frozen=True)
class Declaration:
    """An option of a model, with the heading of its group."""

    name: str
    field: FieldInfo
    option: Option
    heading: str

    @property
    def keyword(self) -> str:
        return self.option.keyword or self.name

    @property
    def flags(self) -> tuple[str, ...]:
        return self.option.flags or (f"--{self.keyword.replace('_', '-')}",)


def _plain(value: Any) -> Any:
    """Python's own types for a pandas Series with names, and for one number of numpy's."""
    if getattr(value, "ndim", None) == 0:
        return value.item()
    has_names = hasattr(value, "to_dict") and any(isinstance(name, str) for name in value.index)
    return value.to_dict() if has_names else value


class Options(BaseModel):
    """The options of a command, or a group of them that commands take on by inheriting from it.

    `positional` are the fields that a Python caller can give without a keyword. None stands for a field's default.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
    )
    heading: ClassVar[str] = "Options"
    positional: ClassVar[tuple[str, ...]] = ()

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**{name: _plain(value) for name, value in values.items() if value is not None})
        except ValidationError as error:
            raise self._worded(error.errors()[0], values) from None
        except UserError as error:
            raise OptionError(self.with_keywords(str(error)), str(error)) from None

    @classmethod
    def declarations(cls) -> list[Declaration]:
        """The class's own options, and then those of each group in the order of its bases."""
        found: dict[str, Declaration] = {}
        for group in cls.__mro__:
            heading = vars(group).get("heading", Options.heading)
            for name in vars(group).get("__annotations__", ()):
                field = cls.model_fields.get(name)
                for marker in field.metadata if field else ():
                    if field and isinstance(marker, Option):
                        found.setdefault(name, Declaration(name, field, marker, heading))
        return list(found.values())

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """The options that a Python caller gave."""
        names = {declared.keyword: declared.name for declared in cls.declarations()}
        if unknown := [keyword for keyword in keywords if keyword not in names]:
            raise UserError(f"There is no option {', '.join(unknown)} here. Choose from: {', '.join(names)}.")
        return cls(**{names[keyword]: value for keyword, value in keywords.items()})

    @classmethod
    def with_keywords(cls, text: str) -> str:
        """`text` for a Python caller, with each of this model's flags as its keyword."""
        keywords = {flag: declared.keyword for declared in cls.declarations() for flag in declared.flags}
        return re.sub(r"(?<![\w-])--?[a-z][a-z0-9-]*", lambda flag: keywords.get(flag[0], flag[0]), text)

    @classmethod
    def flags_for(cls, values: Mapping[str, Any]) -> list[str]:
        """The words of a command line that give these fields their `values`, where those are not the defaults."""
        words = []
        for declared in cls.declarations():
            value, flag = values.get(declared.name), declared.flags[-1]
            if value is None or value == declared.field.default:
                continue
            if isinstance(value, bool):
                words.append(flag if value else flag.replace("--", "--no-", 1))
            else:
                words += [
                    word for item in (value if isinstance(value, tuple) else [value]) for word in (flag, str(item))
                ]
        return words

    def but(self, **changes: Any) -> Self:
        """A copy with other values, which are not checked."""
        return self.model_copy(update=changes)

    def group(self, kind: type[Group]) -> Group:
        """One group's options on their own, to be stored or compared."""
        return kind(**{name: getattr(self, name) for name in kind.model_fields})

    @classmethod
    def _worded(cls, error: Mapping[str, Any], values: Mapping[str, Any]) -> OptionError:
        name = error["loc"][0]
        declared = next((each for each in cls.declarations() if each.name == name), None)
        keyword, flag = (declared.keyword, declared.flags[-1]) if declared else (name, name)
        if error["type"] == "missing":
            return OptionError(f"Give {keyword}.", f"Give {flag}.")
        problem = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        typed = " ".join(map(str, error["input"])) if isinstance(error["input"], tuple) else error["input"]
        return OptionError(f"{keyword}={values[name]!r}: {problem}.", f"{flag} {typed}: {problem}.")
