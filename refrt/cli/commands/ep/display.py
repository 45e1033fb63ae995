"""What `refrt ep` prints for people."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console

from refrt.cli.output import plain, shortened, table

_MAX_SHOWN_CASES = 20
_MAX_CASE_LENGTH = 400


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


def show_check(out: Console, entry: Mapping[str, Any]) -> None:
    reason = f", as {entry['skipped']}" if entry["status"] == "skipped" else ""
    out.print(f"{entry['name']}: {entry['status']}{reason}", soft_wrap=True)
    for line in (*entry["findings"], *(f"note: {note}" for note in entry["notes"])):
        out.print(f"  {_one_line(line)}", soft_wrap=True)


def show_cases(out: Console, cases: Sequence[Mapping[str, Any]], failed: Sequence[Mapping[str, Any]]) -> None:
    if cases:
        counts = Counter(case["status"] for case in cases)
        out.print(f"cases: {', '.join(f'{count} {status}' for status, count in counts.most_common())}")
    for case in sorted(failed, key=lambda case: case["status"] != "crash")[:_MAX_SHOWN_CASES]:
        line = _one_line(f"{case['name']}: {case['status']}: {case['detail']}")
        out.print(f"  {shortened(line, _MAX_CASE_LENGTH)}", soft_wrap=True)
    if len(failed) > _MAX_SHOWN_CASES:
        out.print(f"  and {len(failed) - _MAX_SHOWN_CASES} more, which --json lists")


def _one_line(text: str) -> str:
    return plain(" ".join(text.split()))
