"""Makes, runs and releases many sessions through refrt's C API, and fails if anything stays behind.

python tools/soak_c_api.py [ROUNDS]
"""

import gc
import os
import sys
import threading
from pathlib import Path

import numpy as np
import onnx

import refrt_capi
from refrt.values import dtypes
from refrt_capi.abi import c, handles, table
from refrt_capi.api.allocators import HOST_POOL

MODEL = """<ir_version: 10, opset_import: ["": 21]>
    g (float[n] x, float[4] past) => (float[n] y, float[4] present) { y = Relu(x) present = Neg(past) }"""
MOST_GROWTH = {"handles": 0, "blocks": 0, "files": 0, "threads": 0, "objects": 200, "bytes": 4 << 20}
"""Python's caches, and the C library's heap, settle only slowly."""


class Failure(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = next(name for name, number in table.ENUMS["OrtErrorCode"].items() if number == code)


class Api:
    """Calls the C API of any library. The parameters that a call leaves out receive its results."""

    def __init__(self, path):
        c.ffi.cdef("uintptr_t* OrtGetApiBase(void);", override=True)
        self.library = c.ffi.dlopen(str(path))
        self.get_api = c.ffi.cast("uintptr_t*(*)(uint32_t)", self.library.OrtGetApiBase()[0])
        fields = table.STRUCTS["OrtApi"].values()
        addresses = zip(fields, c.ffi.unpack(self.get_api(table.OLDEST_API), len(fields)), strict=True)
        self.slots = {field.name: (field, c.ffi.cast(c.function_type(field), at)) for field, at in addresses}
        self.allocator = self("GetAllocatorWithDefaultOptions")
        self.cpu = self("CreateCpuMemoryInfo", 0, 0)
        self.env = self("CreateEnv", 4, "test")

    def __call__(self, name, *arguments):
        field, function = self.slots[name]
        kept = []
        given = [
            self._lowered(item, c.erased(kind), kept) for item, kind in zip(arguments, field.parameters, strict=False)
        ]
        results = [c.ffi.new(c.erased(kind)) for kind in field.parameters[len(arguments) :]]
        returned = function(*given, *results)
        if field.returns_status and returned:
            failure = Failure(self("GetErrorCode", returned), c.read_text(self("GetErrorMessage", returned)))
            self("ReleaseStatus", returned)
            raise failure
        return returned if not results else results[0][0] if len(results) == 1 else [item[0] for item in results]

    def _lowered(self, item, kind, kept):
        if isinstance(item, str | bytes):
            kept.append(c.ffi.new("char[]", item.encode() if isinstance(item, str) else item))
            return c.address_of(kept[-1])
        if isinstance(item, list):
            return c.ffi.new(f"{kind[:-1]}[]", [self._lowered(part, "", kept) for part in item])
        return (c.ffi.NULL if "*" in kind else 0) if item is None else item

    def text(self, name, *arguments):
        """Calls a slot that allocates a string."""
        address = self(name, *arguments, self.allocator)
        text = c.read_text(address)
        self("AllocatorFree", self.allocator, address)
        return text

    def session(self, model, options=None):
        content = model.SerializeToString()
        return self("CreateSessionFromArray", self.env, content, len(content), options)

    def tensor(self, array):
        """A value that shares the array's memory."""
        data, shape = (array.ctypes.data, array.nbytes), (list(array.shape), array.ndim)
        return self("CreateTensorWithDataAsOrtValue", self.cpu, *data, *shape, dtypes.to_code(array.dtype))

    def run(self, session, feeds, outputs, options=None):
        """`outputs` has a value, or None, for each name."""
        found = c.addresses(value or 0 for value in outputs.values())
        self("Run", session, options, list(feeds), list(feeds.values()), len(feeds), list(outputs), len(outputs), found)
        return list(found)


def one_round(api, model):
    x, cache = np.float32([1, -2, 3]), np.ones(4, np.float32)
    options, run_options = api("CreateSessionOptions"), api("CreateRunOptions")
    session = api.session(model, options)
    assert api.text("SessionGetInputName", session, 0) == "x"
    api("ReleaseTypeInfo", api("SessionGetOutputTypeInfo", session, 0))
    api("ReleaseModelMetadata", api("SessionGetModelMetadata", session))
    feeds = {"x": api.tensor(x), "past": api.tensor(cache)}
    y, _ = api.run(session, feeds, {"y": None, "present": feeds["past"]}, run_options)
    assert c.read_bytes(api("GetTensorMutableData", y), 12) == np.float32([1, 0, 3]).tobytes() and cache[0] == -1
    binding = api("CreateIoBinding", session)
    for name, value in feeds.items():
        api("BindInput", binding, name, value)
    api("BindOutputToDevice", binding, "y", api.cpu)
    api("RunWithBinding", session, None, binding)
    try:
        api.run(session, feeds, {"absent": None})
    except Failure as failure:
        assert failure.code == "ORT_INVALID_ARGUMENT"
    for value in (y, *feeds.values()):
        api("ReleaseValue", value)
    for kind, handle in {"IoBinding": binding, "Session": session, "SessionOptions": options}.items():
        api(f"Release{kind}", handle)
    api("ReleaseRunOptions", run_options)


def holdings():
    gc.collect()
    return {
        "handles": len(handles.owned),
        "blocks": len(HOST_POOL.blocks),
        "files": len(os.listdir("/proc/self/fd")),
        "threads": threading.active_count(),
        "objects": len(gc.get_objects()),
        "bytes": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
    }


def growth(api, rounds, settling, step=one_round):
    """What the process holds after `rounds` more rounds, and did not after the first `settling`."""
    model = onnx.parser.parse_model(MODEL)
    for _ in range(settling):
        step(api, model)
    before = holdings()
    for _ in range(rounds):
        step(api, model)
    return {name: count - before[name] for name, count in holdings().items()}


def leaks(grown):
    return [name for name, count in grown.items() if count > MOST_GROWTH[name]]


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
    measured = growth(Api(refrt_capi.library_path()), count, settling=300)
    print(f"growth over {count:,} sessions:", ", ".join(f"{number:,} {name}" for name, number in measured.items()))
    sys.exit(f"leaked: {', '.join(leaks(measured))}" if leaks(measured) else 0)
