"""A MkDocs hook that renders formulas as MathML, so that the site needs no script from elsewhere."""

import html
import re
from typing import Any

from latex2mathml.converter import convert


def on_page_content(content: str, **_: Any) -> str:
    return re.sub(
        r'<span class="arithmatex">\\\((.*?)\\\)</span>', lambda match: convert(html.unescape(match[1])), content
    )
