"""What `refrt ep` prints for people."""

import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console

from refrt.cli.output import plain, shortened, table

if TYPE_CHECKING:
    from refrt_conformance.plugins.course import Check

_MAX_DETAIL_LENGTH = 700


def show_info(out: Console, report: dict[str, Any]) -> None:
    out.print(plain(report["library"]), style="bold", soft_wrap=True)
    versions = ", ".join(map(str, report["api_versions"]))
    out.print(f"It asks for API {versions}, and was shown {', '.join(report['hardware'])}.")
    factories = [[f["name"], f["vendor"], f["version"], f["api_version"]] for f in report["factories"]]
    out.print(table("Factories", ["name", "vendor", "version", ">API"], factories))
    if not report["devices"]:
        out.print("It offers no device on this hardware. --hardware shows it other hardware.")
    for device in report["devices"]:
        memory = [item["name"] for item in device["memory"] if not item["on_host"]]
        rows = [("memory", ", ".join(memory) or "the host's"), ("streams", "yes" if device["streams"] else "no")]
        if "error" in device:
            rows.append(("error", device["error"]))
        else:
            rows.append(("compiles", "yes" if device["compiles"] else "no"))
            rows.append(("kernels", ", ".join(device["kernels"]) or "none"))
        rows += device["metadata"].items()
        rows += [(f"option {key}", value) for key, value in device["options"].items()]
        out.print(table(f"Device {device['index']}: {device['provider']} on {device['hardware']}", ["", ""], rows))


def show_check(out: Console, check: "Check") -> None:
    reason = f", as {check.skipped}" if check.status == "skipped" else ""
    out.print(f"{check.name}: {check.status}{reason}", soft_wrap=True)
    for line in (*check.findings, *(f"note: {note}" for note in check.notes)):
        out.print(f"  {_one_line(line)}", soft_wrap=True)


def show_findings(out: Console, findings: Sequence[Mapping[str, Any]]) -> None:
    for number, finding in enumerate(findings, 1):
        first, *others = finding["cases"]
        more = f" and {len(others):,} more" if others else ""
        out.print(f"\nFinding {number}, in {plain(first)}{more}", style="bold", soft_wrap=True)
        lines = [shortened(finding["detail"], _MAX_DETAIL_LENGTH), f"Model: {finding['model']}", *finding["causes"]]
        if finding["folder"]:
            lines.append(f"To see it again, add: --cases {shlex.quote(finding['folder'])}")
        for line in lines:
            out.print(f"  {_one_line(line)}", soft_wrap=True)
    if findings:
        out.print()


def _one_line(text: str) -> str:
    return plain(" ".join(text.split()))
