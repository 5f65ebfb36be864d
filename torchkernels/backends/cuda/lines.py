"""Collects the lines of a Triton kernel that has one main loop."""

from collections.abc import Iterator
from contextlib import contextmanager


class Lines:
    """Lines go to the part before the loop, its body, or the part after it."""

    def __init__(self) -> None:
        self.before: list[str] = []
        self.body: list[str] = []
        self.after: list[str] = []
        self.lines, self.indent, self.count = self.body, 0, 0
        self.hoisted: dict[str, str] = {}

    @contextmanager
    def before_the_loop(self) -> Iterator[None]:
        self.lines = self.before
        yield
        self.lines = self.body

    def line(self, text: str) -> None:
        self.lines.append("    " * self.indent + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        self.indent += 1
        yield
        self.indent -= 1

    def name(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def let(self, value: str) -> str:
        name = self.name()
        self.line(f"{name} = {value}")
        return name

    def variable(self, initial: str) -> str:
        """A value that lives across the column loop."""
        name = self.name()
        self.before.append(f"{name} = {initial}")
        return name

    def hoist(self, value: str) -> str:
        if value not in self.hoisted:
            self.hoisted[value] = self.variable(value)
        return self.hoisted[value]
