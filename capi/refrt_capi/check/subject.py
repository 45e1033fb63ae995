"""The plugin under test, and the record of its last calls, which survives a crash."""

import functools
import mmap
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from refrt.providers.protocol import ProviderSettings
from refrt_capi.abi import trace
from refrt_capi.host.provider import PluginProvider, create_provider

R = TypeVar("R")

_LINE = 256
_PLACES = {">": 0, "<": _LINE}
"""Where the mapped file keeps the call into the plugin, and the call from it."""


@dataclass(frozen=True)
class Subject:
    argument: str
    """What follows "plugin:"."""
    options: tuple[tuple[str, str], ...]
    traced: bool = False
    folder: Path = Path()
    """Where the process that runs the plugin leaves its record."""

    @property
    def provider(self) -> str:
        return f"plugin:{self.argument}"

    def create(self) -> PluginProvider:
        return create_provider(self.argument, ProviderSettings(options=dict(self.options)))

    def watch(self, function: Callable[..., R], *arguments: Any) -> R:
        """Call a function while the plugin's calls are recorded."""
        _record(self)
        return function(*arguments)

    def last_calls(self) -> Mapping[str, str | None]:
        """The call into the plugin that was under way, and the last that it made to the host."""
        path = self.folder / "last"
        content = path.read_bytes() if path.exists() else b""
        lines = [content[at : at + _LINE].partition(b"\0")[0].decode(errors="replace") for at in _PLACES.values()]
        return {"plugin_call": lines[0] or None, "host_call": lines[1] or None}

    def take_trace(self) -> str:
        path = self.folder / "trace"
        if not path.exists():
            return ""
        text = path.read_text(errors="replace")
        path.write_bytes(b"")
        return text


@functools.cache
def _record(subject: Subject) -> None:
    with open(subject.folder / "last", "w+b") as file:
        file.truncate(2 * _LINE)
        last = mmap.mmap(file.fileno(), 0)
    log = open(subject.folder / "trace", "ab", buffering=0) if subject.traced else None  # noqa: SIM115 (never closed)

    this_thread = threading.local()

    def note(kind: str, text: str) -> None:
        content = text.encode(errors="replace")[: _LINE - 1] + b"\0"
        last[_PLACES[kind] : _PLACES[kind] + len(content)] = content

    def listen(line: str) -> None:
        kind, text = line[0], line[2:]
        entered = vars(this_thread).setdefault("entered", [])
        if kind == ">":
            entered.append(text)
        if kind in _PLACES:
            note(kind, text)
        elif kind == "=" and text in entered:
            entered.remove(text)
            note(">", entered[-1] if entered else f"{text}, which returned")
        if log is not None:
            log.write(line.encode(errors="replace") + b"\n")

    trace.listeners.append(listen)
