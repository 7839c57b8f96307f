"""Tables of text, the figures in their cells, and those tables in Markdown and LaTeX."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from nnunet_ext.evaluation.summary import Summary
from nnunet_ext.storage.files import write_text
from nnunet_ext.storage.outputs import OutputFolder

# One pixel is a far greater share of any cohort.
_ROUNDING_ERROR = 1e-14
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "µ": r"$\mu$",
    "²": r"$^2$",
    "\n": " ",
}


@dataclass(frozen=True)
class Table:
    """A table of text, with a note to go under it."""

    title: str
    note: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]

    def markdown(self) -> str:
        """The table as Markdown, under its title."""
        header, *rows = ("| " + " | ".join(map(markdown_text, row)) + " |" for row in (self.columns, *self.rows))
        rule = "| --- |" + " ---: |" * (len(self.columns) - 1)
        return "\n".join(
            [f"### {markdown_text(self.title)}", "", header, rule, *rows, "", markdown_text(self.note), ""]
        )

    def latex(self) -> str:
        """The table as LaTeX, which needs the package booktabs."""

        def text(cell: str) -> str:
            return cell.translate(str.maketrans(_LATEX))

        header, *rows = (" & ".join(map(text, row)) + r" \\" for row in (self.columns, *self.rows))
        caption = rf"\caption{{{text(self.title)}. {text(self.note)}}}"
        alignment = "l" + "r" * (len(self.columns) - 1)
        opening = [r"\begin{table}", r"\centering\small", caption, rf"\begin{{tabular}}{{{alignment}}}"]
        body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        return "\n".join([*opening, *body, r"\end{tabular}", r"\end{table}", ""])


def markdown_text(text: str) -> str:
    """`text` on one line, with nothing that Markdown would take for markup. Within a word, an underscore is none."""
    return re.sub(r"[\r\n]+", " ", re.sub(r"[\\`*<>|\[\]$&#~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text))


def write_markdown_and_latex(folder: OutputFolder, tables: Sequence[Table], warnings: Sequence[str]) -> None:
    """Writes `tables.md` and `tables.tex`, each with the warnings at its top."""
    cautions = [Table("Warnings", "", ["Read these first"], [[each] for each in warnings])] if warnings else []
    with folder.writing("tables.md") as file:
        write_text(file, "\n".join(table.markdown() for table in [*cautions, *tables]))
    comments = [f"% Warning: {' '.join(warning.split())}" for warning in warnings]
    with folder.writing("tables.tex") as file:
        write_text(file, "\n".join([r"% Needs \usepackage{booktabs}.", *comments, *(each.latex() for each in tables)]))


def figure(value: float | None, style: str = ".3f") -> str:
    """A figure as text, or "absent". One that `style` would round to zero gets two significant digits instead."""
    if value is None:
        return "absent"
    text = format(value, style)
    if re.search("[1-9]", text) or not _ROUNDING_ERROR < abs(value) < 1:
        return text
    shown = abs(value) * (100 if style.endswith("%") else 1)
    return format(value, re.sub(r"\.\d+", f".{1 - math.floor(math.log10(shown))}", style))


def with_deviation(spread: Summary, style: str = ".3f") -> str:
    """A mean and its deviation as text, such as "0.812 ± 0.034"."""
    return figure(spread["mean"], style) + ("" if spread["sd"] is None else f" ± {figure(spread['sd'], style)}")


def with_interval(interval: Summary, style: str = ".3f") -> str:
    """A value and its interval as text, such as "0.812 (0.790 to 0.835)"."""
    value, low, high = (figure(interval[key], style) for key in ("value", "low", "high"))
    return value if interval["low"] is None else f"{value} ({low} to {high})"
