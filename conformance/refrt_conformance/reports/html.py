"""Reports for a browser: pages that need nothing else. A page's script builds it from JSON, as text."""

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any

from refrt_conformance.reports import stored
from refrt_conformance.reports.report import Report


def page(report: Report) -> str:
    return assemble("page", {**stored.as_json(report), "selection": None, "headline": report.headline()})


def assemble(name: str, content: Mapping[str, Any]) -> str:
    """The template `name`.html, with its style, its script, and the data that the script reads."""
    style, script = (_read(f"base.{kind}") + _read(f"{name}.{kind}") for kind in ("css", "js"))
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return Template(_read(f"{name}.html")).substitute(style=style, script=script, digest=digest, data=data)


def _read(file: str) -> str:
    return resources.files(__package__).joinpath(file).read_text(encoding="utf-8")
