"""Counts how often the speed gate is right while another process keeps the machine busy.

    python tools/bench_trials.py                # 20 trials each way
    python tools/bench_trials.py --trials 5 --busy 3 -- --seconds 1

One way gates onnxruntime against itself at a threshold of 5%. The other gates a copy that does 15% more work.
It exits with 1 if more than one trial in 20 fails the first, or misses the second. Options after -- go to the gate.
"""

import argparse
import collections
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

THRESHOLD = 1.05
# It works and rests in bursts of random length, which is harder on a gate than a steady load.
BUSY = """
import random, time
while True:
    end = time.monotonic() + random.uniform(0, 1)
    while time.monotonic() < end:
        sum(bytearray(1 << 18))
    time.sleep(random.uniform(0, 0.2))
"""


class Plain:
    """onnxruntime as an onnx.backend."""

    extra_work = 0.0

    @classmethod
    def prepare(cls, model, device):
        return cls(model)

    def __init__(self, model):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run(self, inputs):
        started = time.thread_time()
        outputs = self._session.run(None, {"x0": inputs[0]})
        end = started + (time.thread_time() - started) * (1 + self.extra_work)
        while time.thread_time() < end:
            pass
        return outputs


class Slowed(Plain):
    extra_work = 0.15


def network(layers=8, width=256, batch=256):
    """A run takes a few milliseconds, about as long as the scheduler's slice, where a busy machine disturbs most."""
    weights = np.random.default_rng(0).standard_normal((layers, width, width), np.float32) / np.float32(width**0.5)
    nodes = []
    for n in range(layers):
        nodes += [helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"m{n}"])]
        nodes += [helper.make_node("Relu", [f"m{n}"], [f"x{n + 1}"])]
    x, y = (helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, [batch, width]) for n in (0, layers))
    graph = helper.make_graph(
        nodes, "g", [x], [y], [numpy_helper.from_array(w, f"w{n}") for n, w in enumerate(weights)]
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def trial(model, backend, extra):
    engines = ["--backend", f"bench_trials:{backend}", "--against", "bench_trials:Plain"]
    gate = ["bench", model, *engines, "--max-ratio", str(THRESHOLD), "--threads", "1", "--json", "-", *extra]
    done = subprocess.run([sys.executable, "-m", "refrt", *gate], cwd=Path(__file__).parent, capture_output=True)
    if done.returncode not in (0, 1):
        sys.exit(done.stderr.decode())
    report = json.loads(done.stdout)
    interval, (engine, _) = report["checks"][0]["interval"], report["engines"]
    print(
        f"{backend:6} {report['verdict']:9} {interval['ratio']:.3f} ({interval['low']:.3f} to {interval['high']:.3f}), "
        f"{engine['rounds']} rounds, {report['seconds']:.0f} s, p10 {engine['p10'] * 1e3:.1f} ms, "
        f"p90 {engine['p90'] * 1e3:.1f} ms, load {os.getloadavg()[0]:.1f}",
        flush=True,
    )
    return report["verdict"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=20, help="how many each way")
    parser.add_argument("--busy", type=int, default=1, help="how many busy processes")
    parser.add_argument("extra", nargs="*", help="options of refrt bench")
    arguments = parser.parse_args()
    counts = {"Plain": collections.Counter(), "Slowed": collections.Counter()}
    with contextlib.ExitStack() as stack:
        model = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
        onnx.save(network(), model)
        for _ in range(arguments.busy):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", BUSY])).kill)
        for _ in range(arguments.trials):
            for backend, verdicts in counts.items():
                verdicts[trial(model, backend, arguments.extra)] += 1
    print(f"Against itself: {dict(counts['Plain'])}. With 15% more work: {dict(counts['Slowed'])}.")
    mistakes = max(counts["Plain"]["fail"], arguments.trials - counts["Slowed"]["fail"])
    return int(mistakes > arguments.trials / 20)


if __name__ == "__main__":
    sys.exit(main())
