"""Loads and runs one damaged model in a worker process, under caps on memory and processor time."""

import contextlib
import faulthandler
import resource
import signal
import tempfile
import traceback
import zlib
from pathlib import Path

import numpy as np

import refrt
from refrt import limits
from refrt._feeds import generate_feeds

ADDRESS_SPACE = 6 << 30
MAX_TENSOR_BYTES = 32 << 20
PROCESSOR_SECONDS = 15
MAX_MESSAGE_LENGTH = 2000
RUN_SECONDS = 2  # A loop may rightly never end.


def attempt(data, feeds):
    """The outcome, "ran", "refused" or the name of a fault, and the fault's details."""
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    limits.MAX_TENSOR_BYTES = MAX_TENSOR_BYTES
    faulthandler.register(signal.SIGPROF, all_threads=False, chain=True)
    signal.setitimer(signal.ITIMER_PROF, PROCESSOR_SECONDS)
    try:
        take_side_road(data, feeds)
        return compare(data, feeds)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((frame for frame in reversed(frames) if "refrt" in frame.filename), frames[-1])
        return f"raw {type(error).__name__} in {Path(frame.filename).name}:{frame.name}", traceback.format_exc()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def take_side_road(data, feeds):
    """One of the other things that users do with a model. The mutant decides which, so that it can be repeated."""
    with contextlib.suppress(refrt.RefrtError), tempfile.TemporaryDirectory() as folder:
        roads = [
            lambda: generate_feeds(data),
            lambda: run(data, feeds, providers=["reference"], optimization="none"),
            lambda: run(data, feeds, precision="float64"),
            lambda: run(data, feeds, providers=["reference"], decode_precision="fp16"),
            lambda: refrt.load(data, providers=["reference"], optimized_model_path=Path(folder, "saved.onnx")),
        ]
        roads[zlib.crc32(data) % len(roads)]()


def compare(data, feeds):
    """Generated code that runs what the reference kernels refuse may have read outside its tensors."""
    try:
        found, providers = run(data, feeds)
    except refrt.RefrtError as error:
        return ("a long message", str(error)) if len(str(error)) > MAX_MESSAGE_LENGTH else ("refused", "")
    if providers <= {"reference"}:
        return "ran", ""
    try:
        expected, _ = run(data, feeds, providers=["reference"])
    except refrt.LimitError:
        return "ran", ""
    except refrt.RefrtError as error:
        return f"ran what reference refuses: {str(error).partition('(')[2].partition(',')[0]}", str(error)
    return ("ran", "") if found == expected else ("other shapes or types than reference", f"{found}\n{expected}")


def run(data, feeds, **options):
    with refrt.load(data, threads=1, **options) as session:
        repr(session.outputs)
        wanted = {meta.name for meta in session.inputs}
        results = session.run({name: feeds[name] for name in wanted & set(feeds)}, timeout=RUN_SECONDS)
        forms = {name: (y.dtype, y.shape) for name, y in results.items() if isinstance(y, np.ndarray)}
        return forms, {placement.provider for placement in session.placements}
