"""What the processes that hold other runtimes need to know and to set. It imports nothing heavy."""

import os
import signal
import sys


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def refuse_telemetry() -> None:
    """Call it before a peer is imported: onnxruntime and OpenVINO would report on their use."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # None makes its import fail.


def describe_ending(status: int | None) -> str:
    """How a process ended, from its exit status. A signal is given as its negative."""
    if status is not None and -status in signal.valid_signals():
        return f"killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
