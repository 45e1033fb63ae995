"""Checks the CUDA provider on a real GPU within eight minutes. It needs no network and no install of refrt.

It runs the GPU tests, onnx's backend suite, a shard of the cells and a short fuzz. Then it times the networks of
gpu_models.py beside PyTorch. Exit 0 means fine, 1 a finding or a missed target, and 2 that there is no usable GPU.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import filelock
import numpy as np

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = [str(ROOT), str(ROOT / "capi"), str(ROOT / "conformance")]
SECONDS = {"checks": 180, "timing": 280}
"""The checks run side by side. In the timing, the networks are prepared side by side, and then take turns."""
TOLERANCES = {"float32": 1e-4, "float16": 2e-2}
TARGETS = {"mean": 1.0, "worst": 1.3}
_RESULT = "RESULT "


class Job:
    """A Python process, with its output in a file, so that it never waits for a reader."""

    def __init__(self, *arguments):
        paths = os.pathsep.join([*PACKAGES, *filter(None, [os.environ.get("PYTHONPATH")])])
        environment = os.environ | {"PYTHONPATH": paths, "ORT_DISABLE_TELEMETRY": "1"}
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        options = {"stdout": self._log, "stderr": subprocess.STDOUT, "start_new_session": True}
        self._process = subprocess.Popen([sys.executable, "-u", *arguments], cwd=ROOT, env=environment, **options)

    def finish(self, deadline):
        """Its exit status, or None if it ran out of time, and its lines."""
        try:
            status = self._process.wait(max(deadline - time.monotonic(), 0.1))
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL) if hasattr(os, "killpg") else self._process.kill()
            status = None
        self._log.seek(0)
        return status, self._log.read().splitlines()


def passed(title, status, lines):
    verdict = {0: "passed", None: "FAILED to end in time"}.get(status, f"FAILED with exit {status}")
    print(f"\n== {title}: {verdict}", *lines[-30:], sep="\n", flush=True)
    return status == 0


def milliseconds(call, seconds):
    """`call` waits for the GPU."""
    for _ in range(3):
        call()
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        before = time.perf_counter()
        call()
        times.append(time.perf_counter() - before)
    return statistics.median(times) * 1e3


def on_refrt(network):
    """A plain run, with inputs and outputs on the GPU, but for the inputs that are sizes. Each step is the same one."""
    import cupy
    from gpu_models import bound

    import refrt
    import refrt.eager

    session = refrt.load(network.model, providers=["cuda"], strict=True)
    bindings, feeds = bound(session, network)
    feeds = {name: refrt.eager.tensor(cupy.asarray(x)) if x.ndim else x for name, x in feeds.items()}
    shapes, name = [binding.shape for binding in bindings], network.model.graph.output[0].name

    def run():
        for binding, shape in zip(bindings, shapes, strict=True):
            binding.shape = shape
        return session.run(feeds, bindings=bindings, as_tensors=True)[name]

    return session, run


def torch_with_gpu():
    with contextlib.suppress(ImportError):
        import torch

        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        torch.set_grad_enabled(False)
        return torch if torch.cuda.is_available() else None
    return None


def waiting(torch, function):
    return lambda: (function(), torch.cuda.synchronize())[0]


def recorded(torch, function):
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            waiting(torch, function)()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = function()
    return waiting(torch, lambda: (graph.replay(), y)[1])


def measure(network, seconds, turn):
    """Yields the times so far, since the last contestant may not be ready in time. Raises for a wrong result.

    `turn` is a lock on the GPU. Both runtimes time candidates in their first run, so that needs it too.
    """
    from gpu_models import as_torch

    import refrt
    from refrt.providers.cuda.trials import FINDINGS
    from refrt_conformance.distance import relative_error

    (session, run), torch = on_refrt(network), torch_with_gpu()
    eager = torch and as_torch(network, "cuda")
    with turn:
        times, found = {"refrt": milliseconds(run, seconds)}, run().numpy()
        if torch:
            times["eager"] = milliseconds(waiting(torch, eager), seconds)
            times["CUDA graph"] = milliseconds(recorded(torch, eager), seconds)
    for finding, count in sorted(Counter(FINDINGS).items()):
        print(f"  {count:4} x {finding.kind}, {finding.family}: {finding.outcome}")
    first = network.model.graph.output[0].name
    expected = eager().cpu().numpy() if torch else refrt.load(network.model, device="cpu").run(network.feeds)[first]
    error = relative_error(found, expected.astype(np.float64))
    print(f"  relative distance from {'PyTorch' if torch else 'the CPU'}: {error:.1e}")
    if not error < TOLERANCES[found.dtype.name] or session.counters.reference_fallbacks:
        raise SystemExit("refrt's result is wrong, or was computed on the CPU.")
    yield times
    if torch:
        (compiled := torch.compile(eager))()  # It spends nearly all of this time on the host.
        with turn:
            times["torch.compile"] = milliseconds(recorded(torch, compiled), seconds)
        yield times


def table(times):
    """Prints the rows for docs/cuda.md, and tells whether every network was compared and the targets are met."""
    ways, ratios = ("refrt", "eager", "CUDA graph", "torch.compile"), []
    print(
        "\n| Network | refrt, ms | PyTorch: eager | CUDA graph | torch.compile | Ratio to the best |",
        "|---" * 6 + "|",
        sep="\n",
    )
    for name, row in times.items():
        peers = [row[way] for way in ways[1:] if way in row]
        ratios += [row["refrt"] / min(peers)] if len(peers) == len(ways) - 1 else []
        ratio = f"{row['refrt'] / min(peers):.2f}x" if peers else "-"
        print("|", " | ".join([name, *(f"{row[way]:.2f}" if way in row else "-" for way in ways), ratio]), "|")
    if len(ratios) < len(times):
        print("Some times are missing, so the targets are not judged. Run it again: what was compiled is kept.")
        return False
    mean = statistics.geometric_mean(ratios)
    print(f"Geometric mean {mean:.2f}x and worst {max(ratios):.2f}x. The targets are {TARGETS}.")
    return mean <= TARGETS["mean"] and max(ratios) <= TARGETS["worst"]


def checks(folder):
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/providers/cuda", "-k"]
    command = ["-m", "refrt"]
    return {
        "GPU tests": Job(*pytest, "on_gpu and not backend_suite and not test_twins"),
        "The JIT's cases, a sample": Job(*pytest, "on_gpu and test_twins"),
        **{f"Backend suite, part {k}": Job(*pytest, f"on_gpu and part{k}") for k in range(1, 9)},
        "Cells, a shard": Job(
            *command, "conformance", "-b", "refrt:cuda", "--suite", "cells", "--shard", "1/40", "-j", "2"
        ),
        "Fuzzing": Job(*command, "fuzz", "-b", "refrt:cuda", "--seconds", "100", "-j", "2", "-o", folder),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", help="only time this one, without a time limit")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long each contestant is timed")
    arguments = parser.parse_args()
    sys.path[:0] = PACKAGES
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from gpu_models import NETWORKS

    from refrt.providers.cuda import probe

    if arguments.network not in (None, *NETWORKS):
        parser.error(f"--network is one of {list(NETWORKS)}")
    if obstacle := probe(0):
        print(f"Nothing was checked: {obstacle}.", file=sys.stderr)
        return 2
    if arguments.network:
        turn = filelock.FileLock(Path(tempfile.gettempdir(), f"refrt-gpu-check-{os.getppid()}.lock"))
        for times in measure(NETWORKS[arguments.network](), arguments.seconds, turn):
            print(_RESULT + json.dumps(times))
        return 0
    return int(not check_all(list(NETWORKS), arguments.seconds))


def check_all(names, seconds):
    import cupy

    print(f"{cupy.cuda.runtime.getDeviceProperties(0)['name'].decode()}, CuPy {cupy.__version__}")
    deadline = time.monotonic() + SECONDS["checks"]
    jobs = checks(tempfile.mkdtemp(prefix="refrt-fuzz-"))
    results = [passed(title, *job.finish(deadline)) for title, job in jobs.items()]
    deadline, times = time.monotonic() + SECONDS["timing"], {}
    jobs = {name: Job(__file__, "--network", name, "--seconds", str(seconds)) for name in names}
    for name, job in jobs.items():
        status, lines = job.finish(deadline)
        results.append(passed(name, status, [line for line in lines if not line.startswith(_RESULT)]))
        times[name] = [{}, *(json.loads(line.removeprefix(_RESULT)) for line in lines if line.startswith(_RESULT))][-1]
    return table(times) and all(results)


if __name__ == "__main__":
    sys.exit(main())
