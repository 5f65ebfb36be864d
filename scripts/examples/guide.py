"""Runs the code of a guide in docs/guides/. It prints its results, and saves its pictures in the current folder."""

import argparse
import re
from pathlib import Path
from typing import Any

GUIDES = {page.stem: page for page in sorted(Path(__file__).resolve().parents[2].glob("docs/guides/*.md"))}


def run(page: Path) -> dict[str, Any]:
    """Runs a page's Python blocks as one program, and returns its variables."""
    text, code = page.read_text(encoding="utf-8"), ""
    for block in re.finditer(r"```python\n(.*?)```", text, re.DOTALL):
        # Blank lines stand in for the prose, so that a traceback points into the page.
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    variables = {"__name__": "__main__"}
    exec(compile(code, page, "exec"), variables)
    return variables


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guide", choices=GUIDES)
    run(GUIDES[parser.parse_args().guide])
