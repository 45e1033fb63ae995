"""Shows the values and the profile of `refrt run`. Each `show` prints, and returns its part of the JSON report."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.console import Console

from refrt.cli.output import duration, table
from refrt.errors import quoted
from refrt.values import dtypes
from refrt.values.arrays import describe
from refrt_conformance.comparison import widened

if TYPE_CHECKING:
    from refrt import Profile

_MAX_REPORTED_VALUES = 16
_MAX_SHOWN_VALUES = 4
_MAX_CELL_LENGTH = 60
_MAX_STEPS = 20


def show_values(
    out: Console, feeds: Mapping[str, Any], given: Collection[str], values: Mapping[str, Any]
) -> dict[str, Any]:
    inputs = [{"name": name, "type": describe(value), "generated": name not in given} for name, value in feeds.items()]
    outputs = [{"name": name, "type": describe(value), **_summary(value)} for name, value in values.items()]
    if inputs:
        rows = [(item["name"], item["type"], "generated" if item["generated"] else "given") for item in inputs]
        out.print(table("Inputs", ["name", "type", "source"], rows))
    out.print(table("Outputs", ["name", "type", ">min", ">max", ">mean", "first values"], map(_output_row, outputs)))
    for item in outputs:
        if item.get("not_finite"):
            out.print(f"{quoted(item['name'])} has {item['not_finite']:,} NaN or infinite values.", style="yellow")
    return {"inputs": inputs, "outputs": outputs}


def _summary(value: Any) -> dict[str, Any]:
    if not isinstance(value, np.ndarray):
        return {}
    first = value.flat[:_MAX_REPORTED_VALUES].tolist()
    summary = {
        "dtype": dtypes.display_name(value.dtype),
        "shape": value.shape,
        "first_values": list(map(str, first)) if value.dtype.kind == "c" else first,
    }
    if value.dtype not in dtypes.FLOATS | dtypes.INTEGERS:
        return summary
    finite = value[np.isfinite(widened(value))]
    summary["not_finite"] = value.size - finite.size
    if finite.size:
        with np.errstate(over="ignore", invalid="ignore"):
            summary |= {"min": finite.min().item(), "max": finite.max().item(), "mean": float(widened(finite).mean())}
    return summary


def _output_row(item: Mapping[str, Any]) -> list[str]:
    first = item.get("first_values", [])
    shown = ", ".join(map(_number, first[:_MAX_SHOWN_VALUES]))
    if len(first) > _MAX_SHOWN_VALUES or len(shown) > _MAX_CELL_LENGTH:
        shown = f"{shown[:_MAX_CELL_LENGTH]} ..."
    return [item["name"], item["type"], *(_number(item.get(key, "")) for key in ("min", "max", "mean")), shown]


def _number(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def show_profile(out: Console, start: "Profile", warm: "Profile") -> dict[str, Any]:
    for title, profile in {"Phases of loading and the first run": start, "Phases of a warm run": warm}.items():
        rows = [(phase.name, phase.calls, duration(phase.seconds)) for phase in profile.phases]
        out.print(table(title, ["phase", ">calls", ">time"], rows))
    nodes = warm.nodes
    total = sum(node.seconds for node in nodes) or 1.0
    slowest = [
        (node.node, node.operator, node.provider, node.calls, duration(node.seconds), f"{node.seconds / total:.1%}")
        for node in nodes[:_MAX_STEPS]
    ]
    is_whole = len(slowest) == len(nodes)
    title = "Its steps, slowest first" if is_whole else f"Its slowest {len(slowest)} of {len(nodes):,} steps"
    out.print(table(title, ["node", "operator", "provider", ">calls", ">time", ">share"], slowest))
    parts: dict[str, Sequence[object]] = {"start": start.phases, "phases": warm.phases, "nodes": nodes}
    return {"profile": {name: [vars(item) for item in items] for name, items in parts.items()}}
