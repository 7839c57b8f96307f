"""Puts paragraphs, lists and commands together as Markdown, with the references of the works that they cite."""

import re
from collections.abc import Iterable, Sequence

from nnunet_ext.methods.references import references_in
from nnunet_ext.pages.tables import markdown_text

METHODS_FILE = "methods.md"
HOW_TO_USE = (
    "nnunet-ext wrote this from what it recorded, and writes it again on each run, so copy it before you edit it. "
    "Add what it cannot know: how the slides were chosen, stained and scanned, and who labelled them."
)


class Document:
    """A Markdown file that is written from top to bottom. Users' text stays text in it."""

    def __init__(self, title: str) -> None:
        self._blocks = [f"# {markdown_text(title)}"]
        self._paragraphs: list[str] = []

    def section(self, heading: str, paragraphs: Iterable[str]) -> None:
        """Adds a heading with its paragraphs, unless they are all empty."""
        if paragraphs := list(filter(None, paragraphs)):
            self._blocks.append(f"## {markdown_text(heading)}")
            self.paragraphs(paragraphs)

    def paragraphs(self, paragraphs: Iterable[str]) -> None:
        """Adds the paragraphs that are not empty."""
        for text in filter(None, paragraphs):
            self._paragraphs.append(text)
            self._blocks.append(markdown_text(text))

    def items(self, heading: str, items: Sequence[str]) -> None:
        """Adds a heading with a list, unless that is empty."""
        if items:
            self._blocks += [f"## {markdown_text(heading)}", "\n".join(f"- {markdown_text(item)}" for item in items)]

    def commands(self, lines: Sequence[str]) -> None:
        """Adds a block of code. It is indented, since a name could close a fence."""
        self._blocks.append("\n".join(f"    {part}" for line in lines for part in re.split(r"\r\n?|\n", line)))

    def finished(self) -> str:
        """The whole text, which ends with the references."""
        self.items("References", references_in(self._paragraphs))
        return "\n\n".join(self._blocks) + "\n"
