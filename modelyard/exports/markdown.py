"""Users' text in Markdown."""

import re


def literal(text: object) -> str:
    """A code span on one line. Unlike escaping, that also keeps renderers from making links of addresses."""
    line = " ".join("".join(each if each.isprintable() else " " for each in str(text)).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    padded = f" {line} " if "`" in line else line or " "
    return f"{fence}{padded}{fence}"
