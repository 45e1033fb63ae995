import itertools
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from refrt import limits
from tests.providers.jit.twins import TARGETS, check, load, machine_of, random
from tests.support import parse_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def chain(count, size, dtype=np.float32):
    nodes = " ".join(f"x{b} = MatMul(x{a}, w{a})" for a, b in itertools.pairwise(range(count + 1)))
    weights = {f"w{n}": (random(size, size, seed=n) / size**0.5).astype(dtype) for n in range(count)}
    kind = "float" if dtype == np.float32 else "float16"
    return parse_model(f"g ({kind}[rows, {size}] x0) => (x{count}) {{ {nodes} }}", **weights)


def mappings():
    """Each one's addresses, file and resident bytes."""
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            span, name = range(*(int(edge, 16) for edge in first.split("-"))), " ".join(rest[4:])
        elif first == "Rss:":
            yield span, name, int(rest[0]) << 10


def in_files(session):
    files = [span for span, name, _ in mappings() if name.endswith("(deleted)")]
    return [any(array.ctypes.data in span for span in files) for array in machine_of(session).weights._arrays.values()]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_weights_beyond_the_limit_are_packed_into_files(monkeypatch, dtype):
    monkeypatch.setattr(limits, "MAX_PACKED_BYTES", 256 * 256 * np.dtype(dtype).itemsize)
    session = check(chain(3, 256, dtype), {"x0": random(7, 256, dtype=dtype)}, targets=TARGETS[:1])
    assert in_files(session) == [False, True, True]


def test_without_a_temporary_folder_they_stay_in_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "MAX_PACKED_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert in_files(check(chain(2, 256), {"x0": random(7, 256)}, targets=TARGETS[:1])) == [False, False]


def test_the_pages_of_the_originals_are_let_go(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "MAX_COPIED_BYTES", 0)
    model, feeds = chain(8, 512), {"x0": random(1, 512)}
    expected = check(model, feeds, targets=TARGETS[:1]).run(feeds)["x8"]
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    session = load(tmp_path / "model.onnx")
    np.testing.assert_array_equal(session.run(feeds)["x8"], expected)
    (resident,) = (size for _, name, size in mappings() if name == str(tmp_path / "weights"))
    assert resident < os.path.getsize(tmp_path / "weights") / 3
