"""What all reports in JUnit XML and Markdown share."""

import re
from collections.abc import Iterable
from xml.etree import ElementTree

from refrt_conformance.results import one_line


def junit_document(root: ElementTree.Element) -> str:
    """It adds each suite's counts."""
    for suite in root:
        for attribute, tag in {"failures": "failure", "errors": "error", "skipped": "skipped"}.items():
            suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
        suite.set("tests", str(len(suite)))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode() + "\n"  # type: ignore[no-any-return]


def row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def code(text: str) -> str:
    """A code span, in which nothing becomes a link, a mention or a tag, and which cannot end its table cell."""
    line = one_line(text, 300).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if line else ""


def escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]()<>&!#|~@$]", r"\\\g<0>", one_line(text, 400))
