"""The C API as an application calls it. Most tests also run on the real library, which shows that they are right."""

import contextlib
import copy
import json
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from refrt.compat._native.defining import DEFINITIONS
from refrt.values import dtypes
from refrt_capi.abi import c, handles, slots, table, trace
from tests.capi.plugins import Builder, W, X, model_of
from tools import soak_c_api
from tools.soak_c_api import Failure

TENSOR, SEQUENCE, MAP = 1, 2, 3
FLOAT, INT64, STRING, INT4 = 1, 7, 8, 22
ADD = model_of("y = Add(x, w)", "float[n, 3] x", "float[n, 3] y")


@pytest.fixture(autouse=True)
def forgotten_breaches():
    yield
    trace.violations.clear()


@contextlib.contextmanager
def fails(code, match=None):
    with pytest.raises(Failure, match=match) as caught:
        yield
    assert caught.value.code == f"ORT_{code}"


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]> {text}')


def shape_of(api, info):
    rank = api("GetDimensionsCount", info)
    sizes, symbols = c.ffi.new("int64_t[]", rank), c.addresses(rank)
    api("GetDimensions", info, sizes, rank)
    api("GetSymbolicDimensions", info, symbols, rank)
    return [c.read_text(symbol) or size for size, symbol in zip(sizes, symbols, strict=True)]


def type_of(api, info):
    kind = api("GetOnnxTypeFromTypeInfo", info)
    if kind == SEQUENCE:
        return [type_of(api, api("GetSequenceElementType", api("CastTypeInfoToSequenceTypeInfo", info)))]
    if kind == MAP:
        inner = api("CastTypeInfoToMapTypeInfo", info)
        return {api("GetMapKeyType", inner): type_of(api, api("GetMapValueType", inner))}
    tensor = api("CastTypeInfoToTensorInfo", info)
    return api("GetTensorElementType", tensor), shape_of(api, tensor)


def read(api, value):
    """The value as nested lists; a map as its keys and its values."""
    if not api("IsTensor", value):
        return [read(api, api("GetValue", value, at, api.allocator)) for at in range(api("GetValueCount", value))]
    code, shape = type_of(api, api("GetTypeInfo", value))
    if code == STRING:
        size, offsets = api("GetStringTensorDataLength", value), c.ffi.new("size_t[]", shape[0])
        content = c.ffi.new("char[]", size + 1)
        api("GetStringTensorContent", value, c.address_of(content), size, offsets, len(offsets))
        ends = [*offsets, size]
        return [c.ffi.buffer(content)[ends[at] : ends[at + 1]].decode() for at in range(len(offsets))]
    content = c.read_bytes(api("GetTensorMutableData", value), api("GetTensorSizeInBytes", value))
    return np.frombuffer(content, dtypes.from_code(code)).reshape(shape).tolist()


def strings(api, *texts):
    value = api("CreateTensorAsOrtValue", api.allocator, [len(texts)], 1, STRING)
    api("FillStringTensor", value, list(texts), len(texts))
    return value


def test_a_session_describes_its_model(api, tmp_path):
    model = parsed("name (float[n, 3] x, float[3] w) => (float[n, 3] y) <float[3] w = {1, 2, 3}> { y = Add(x, w) }")
    model.producer_name, model.model_version = "maker", 7
    model.metadata_props.add(key="rate", value="16000")
    onnx.save(model, path := tmp_path / "mödel.onnx")
    options = api("CreateSessionOptions")
    clone = api("CloneSessionOptions", options)
    api("AddFreeDimensionOverrideByName", clone, "n", 2)
    session, fixed = (api("CreateSession", api.env, str(path), given) for given in (options, clone))
    roles = ("Input", "Output", "OverridableInitializer")
    assert [api(f"SessionGet{role}Count", session) for role in roles] == [1, 1, 1]
    assert [api.text(f"SessionGet{role}Name", session, 0) for role in roles] == ["x", "y", "w"]
    assert type_of(api, api("SessionGetInputTypeInfo", session, 0)) == (FLOAT, ["n", 3])
    assert type_of(api, api("SessionGetInputTypeInfo", fixed, 0)) == (FLOAT, [2, 3])
    metadata = api("SessionGetModelMetadata", session)
    assert [api.text(f"ModelMetadataGet{name}", metadata) for name in ("ProducerName", "GraphName")] == [
        "maker",
        "name",
    ]
    assert api("ModelMetadataGetVersion", metadata) == 7
    assert c.read_text(api("ModelMetadataLookupCustomMetadataMap", metadata, api.allocator, "rate")) == "16000"
    with fails("FAIL"):
        api("SessionGetInputName", session, 1, api.allocator)


def test_outputs_are_allocated_or_go_into_the_callers_buffer(api):
    session, buffer = api.session(ADD), np.zeros_like(X)
    (y,) = api.run(session, {"x": api.tensor(X)}, {"y": None})
    given = api.tensor(buffer)
    assert api.run(session, {"x": y}, {"y": given}) == [given]
    api("ReleaseSession", session)
    assert (read(api, y), buffer.tolist()) == ((X + W).tolist(), (X + W + W).tolist())


def test_a_buffer_may_be_an_input_and_an_output_in_each_run(api):
    session, buffer = api.session(ADD), X.copy()
    value = api.tensor(buffer)
    for output in (value, value, api.tensor(buffer)):
        api.run(session, {"x": value}, {"y": output})
    np.testing.assert_array_equal(buffer, X + 3 * W)


def test_a_buffer_that_does_not_fit_is_left_alone(api):
    buffer = np.zeros((1, 3), np.float32)
    with pytest.raises(Failure):
        api.run(api.session(ADD), {"x": api.tensor(X)}, {"y": api.tensor(buffer)})
    assert not buffer.any()


def test_scalars_and_empty_tensors(api):
    session = api.session(parsed("g (float s, float[n] x) => (float t, float[n] y) { t = Neg(s) y = Mul(x, s) }"))
    scalar = np.array(2, np.float32)
    empty = api("CreateTensorWithDataAsOrtValue", api.cpu, None, 0, [0], 1, FLOAT)
    outputs = api.run(session, {"s": api.tensor(scalar), "x": empty}, {"t": None, "y": None})
    assert [read(api, value) for value in outputs] == [-2, []]


def test_strings(api):
    session = api.session(parsed("g (string[n] x) => (string[n] y) { y = StringConcat(x, x) }"))
    x, buffer = strings(api, "ä", "", "old"), strings(api, "", "", "")
    c.write_bytes(api("GetResizedStringTensorElementBuffer", x, 2, 2), b"ab")
    (y,) = api.run(session, {"x": x}, {"y": None})
    api.run(session, {"x": x}, {"y": buffer})
    assert read(api, y) == read(api, buffer) == ["ää", "", "abab"]
    with fails("INVALID_ARGUMENT"):
        api("GetStringTensorElementLength", y, 3)


def test_packed_elements(api):
    session = api.session(parsed("g (int4[2, 2] x) => (int4[2, 2] y) { y = Transpose(x) }"))
    given, buffer = np.uint8([0x21, 0xF3]), np.zeros(2, np.uint8)
    x, y = (api("CreateTensorWithDataAsOrtValue", api.cpu, a.ctypes.data, 2, [2, 2], 2, INT4) for a in (given, buffer))
    api.run(session, {"x": x}, {"y": y})
    assert buffer.tolist() == [0x31, 0xF2]


def test_sequences(api):
    body = "{ y = SequenceErase(x) }"
    session = api.session(parsed(f"g (seq(float[3]) x) => (seq(float[3]) y) {body}"))
    assert type_of(api, api("SessionGetInputTypeInfo", session, 0)) == [(FLOAT, [3])]
    (y,) = api.run(session, {"x": api("CreateValue", [api.tensor(W), api.tensor(X[0])], 2, SEQUENCE)}, {"y": None})
    assert (api("GetValueType", y), read(api, y)) == (SEQUENCE, [W.tolist()])
    (rest,) = api.run(session, {"x": y}, {"y": None})
    assert read(api, rest) == []


def test_maps(api):
    body = """{ v = ai.onnx.ml.DictVectorizer<int64_vocabulary = [5, 9]>(x)
                y = ai.onnx.ml.ZipMap<classlabels_strings = ["b", "a"]>(v) }"""
    session = api.session(parsed(f"g (map(int64, float) x) => (seq(map(string, float)) y) {body}"))
    assert type_of(api, api("SessionGetOutputTypeInfo", session, 0)) == [{STRING: (FLOAT, [])}]
    keys, values = np.int64([9, 5]), np.float32([1, 2])
    x = api("CreateValue", [api.tensor(keys), api.tensor(values)], 2, MAP)
    (y,) = api.run(session, {"x": x}, {"y": None})
    assert (read(api, x), read(api, y)) == ([[5, 9], [2, 1]], [[["a", "b"], [1, 2]]])


def test_a_binding_outlives_the_callers_references(api):
    session, buffer = (
        api.session(model_of("y = Add(x, w) z = Neg(x)", outputs="float[2, 3] y, float[2, 3] z")),
        X.copy(),
    )
    binding, allocator = api("CreateIoBinding", session), api("CreateAllocator", session, api.cpu)
    x = api("CreateTensorAsOrtValue", allocator, [2, 3], 2, FLOAT)
    c.write_bytes(api("GetTensorMutableData", x), X.tobytes())
    api("BindInput", binding, "x", x)
    api("ReleaseValue", x)
    api("BindOutput", binding, "z", api.tensor(buffer))
    api("BindOutputToDevice", binding, "y", api.cpu)
    api("SynchronizeBoundInputs", binding)
    api("RunWithBinding", session, api("CreateRunOptions"), binding)
    names, _, count = api("GetBoundOutputNames", binding, allocator)
    found, _ = api("GetBoundOutputValues", binding, allocator)
    api("ReleaseIoBinding", binding)
    assert c.read_bytes(names, count) == b"zy"
    assert [read(api, c.ffi.cast("uintptr_t*", found)[at]) for at in (0, 1)] == [(-X).tolist(), (X + W).tolist()]
    np.testing.assert_array_equal(buffer, -X)


def test_failures_have_onnxruntimes_codes(api, tmp_path):
    with fails("NO_SUCHFILE"):
        api("CreateSession", api.env, str(tmp_path / "absent.onnx"), None)
    with fails("INVALID_PROTOBUF"):
        api("CreateSessionFromArray", api.env, b"\xff" * 9, 9, None)
    with fails("INVALID_GRAPH"):
        api.session(model_of("y = Relu(x, x)"))
    session, doubles, options = api.session(ADD), X.astype(np.float64), api("CreateRunOptions")
    x = api.tensor(X)
    for feeds, output in [
        ({"x": api.tensor(doubles)}, "y"),
        ({"x": api.tensor(W)}, "y"),
        ({"q": x}, "y"),
        ({"x": x}, "q"),
    ]:
        with fails("INVALID_ARGUMENT"):
            api.run(session, feeds, {output: None})
    api("RunOptionsSetTerminate", options)
    with fails("FAIL"):
        api.run(session, {"x": x}, {"y": None}, options)
    api("RunOptionsUnsetTerminate", options)
    api.run(session, {"x": x}, {"y": None}, options)


@pytest.mark.parametrize("name", ["y", "absent"])
def test_a_run_in_the_background_ends_in_its_callback(api, name):
    options, ended = api("CreateSessionOptions"), queue.SimpleQueue()
    api("SetIntraOpNumThreads", options, 2)
    session = api.session(ADD, options)
    callback = c.ffi.callback(c.function_type(table.CALLBACKS["RunAsyncCallbackFn"]), lambda *given: ended.put(given))
    keep = handles.Handle()
    inputs, x, names, outputs = map(c.addresses, ([keep.text("x")], [api.tensor(X)], [keep.text(name)], 1))
    api("RunAsync", session, None, inputs, x, 1, names, 1, outputs, c.address_of(callback), 42)
    context, found, count, status = ended.get(timeout=60)
    assert (context, count, api("GetErrorCode", status) if status else 0) == ((42, 1, 0) if name == "y" else (42, 0, 2))
    assert status or read(api, found[0]) == (X + W).tolist()


def test_threads_share_a_session(ours):
    session = ours.session(ADD)

    def work(number):
        x = X + number
        return all(
            read(ours, ours.run(session, {"x": ours.tensor(x)}, {"y": None})[0]) == (x + W).tolist() for _ in range(20)
        )

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_the_cpu_is_a_provider_and_a_device(api):
    names, count = api("GetAvailableProviders")
    names = c.ffi.cast("uintptr_t*", names)
    assert c.read_text(names[count - 1]) == "CPUExecutionProvider"
    api("ReleaseAvailableProviders", names, count)
    devices, options = c.ffi.cast("uintptr_t*", api("GetEpDevices", api.env)[0]), api("CreateSessionOptions")
    assert c.read_text(api("EpDevice_EpName", devices[0])) == "CPUExecutionProvider"
    api("SessionOptionsAppendExecutionProvider_V2", options, api.env, devices, 1, None, None, 0)
    api.session(ADD, options)
    with pytest.raises(Failure):
        api("SessionOptionsAppendExecutionProvider", options, "QNN", None, None, 0)


def test_an_application_chooses_a_plugin(ours, tmp_path):
    ours("RegisterExecutionProviderLibrary", ours.env, "chosen", str(Builder(tmp_path).build("sample")))
    address, count = ours("GetEpDevices", ours.env)
    options = ours("CreateSessionOptions")
    device = c.ffi.cast("uintptr_t*", address)[count - 1]
    ours("SessionOptionsAppendExecutionProvider_V2", options, ours.env, [device], 1, None, None, 0)
    ours("AddSessionConfigEntry", options, "session.disable_cpu_ep_fallback", "1")
    session = ours.session(model_of("y = Add(x, w)"), options)
    assert read(ours, ours.run(session, {"x": ours.tensor(X)}, {"y": None})[0]) == (X + W).tolist()
    ours("ReleaseSession", session)
    ours("UnregisterExecutionProviderLibrary", ours.env, "chosen")


def test_options_take_effect_or_are_refused(ours, tmp_path):
    threading, options = ours("CreateThreadingOptions"), ours("CreateSessionOptions")
    ours("SetOptimizedModelFilePath", options, str(tmp_path / "saved.onnx"))
    ours("EnableProfiling", options, str(tmp_path / "profile"))
    ours("SetSessionGraphOptimizationLevel", options, 0)
    ours("DisablePerSessionThreads", options)
    model = model_of("t = Identity(x) y = Add(t, w)")
    with fails("FAIL", "CreateEnvWithGlobalThreadPools"):
        ours.session(model, options)
    env, content = ours("CreateEnvWithGlobalThreadPools", 2, "", threading), model.SerializeToString()
    session = ours("CreateSessionFromArray", env, content, len(content), options)
    ours.run(session, {"x": ours.tensor(X)}, {"y": None})
    assert len(onnx.load(tmp_path / "saved.onnx").graph.node) == 2
    with open(ours.text("SessionEndProfiling", session)) as file:
        assert json.load(file)
    ours("AddSessionConfigEntry", options, "session.load_model_format", "ORT")
    with fails("NOT_IMPLEMENTED", "model format"):
        ours("CreateSessionFromArray", env, content, len(content), options)
    with fails("NOT_IMPLEMENTED", "OrtApi.EnableOrtCustomOps"):
        ours("EnableOrtCustomOps", options)
    gpu = ours("CreateMemoryInfo", "Cuda", 0, 0, 0)
    with fails("NOT_IMPLEMENTED", "Cuda"):
        ours.run(session, {"x": ours("CreateTensorWithDataAsOrtValue", gpu, 16, 24, [2, 3], 2, FLOAT)}, {"y": None})


@pytest.mark.parametrize(
    "way", ["AddInitializer", "AddExternalInitializers", "AddExternalInitializersFromFilesInMemory"]
)
def test_weights_come_from_the_options(api, way):
    model, options, other = copy.deepcopy(ADD), api("CreateSessionOptions"), W * 3
    if way == "AddInitializer":
        api(way, options, "w", api.tensor(other))
    else:
        onnx.external_data_helper.set_external_data(model.graph.initializer[0], "w.bin")
        model.graph.initializer[0].ClearField("raw_data")
        if way == "AddExternalInitializers":
            api(way, options, ["w"], [api.tensor(other)], 1)
        else:
            api(way, options, ["w.bin"], [other.ctypes.data], [other.nbytes], 1)
    session = api.session(model, api("CloneSessionOptions", options))
    assert read(api, *api.run(session, {"x": api.tensor(X)}, {"y": None})) == (X + other).tolist()


def test_a_value_info_outlives_its_type_info(api):
    editor, fields = api("GetModelEditorApi"), table.FUNCTION_TABLES["OrtModelEditorApi"]
    address = c.ffi.cast("uintptr_t*", editor)[list(fields).index("CreateValueInfo")]
    create = c.ffi.cast(c.function_type(fields["CreateValueInfo"]), address)
    kind, name, made = api("SessionGetInputTypeInfo", api.session(ADD), 0), c.ffi.new("char[]", b"x"), c.addresses(1)
    assert not create(c.address_of(name), kind, made)
    api("ReleaseTypeInfo", kind)
    assert c.read_text(api("GetValueInfoName", made[0])) == "x"
    assert type_of(api, api("GetValueInfoTypeInfo", made[0])) == (FLOAT, ["n", 3])
    api("ReleaseValueInfo", made[0])


def test_every_version_up_to_ours_is_served(ours, capsys):
    assert [version for version in range(40) if ours.get_api(version)] == list(range(1, table.NEWEST_API + 1))
    assert "not 39" in capsys.readouterr().err
    assert ours("GetCompileApi") and not ours("GetTrainingApi", 24)


def test_null_and_wrong_arguments_give_a_status(ours):
    """Each pointer of each slot is NULL in turn, and each handle is of the wrong kind, while the rest are sound."""
    session, released = ours.session(ADD), ours("CreateRunOptions")
    ours("ReleaseRunOptions", released)
    sound = {"OrtSession": session, "OrtEnv": ours.env, "OrtAllocator": ours.allocator, "OrtMemoryInfo": ours.cpu}
    sound |= {"OrtValue": ours.tensor(X), "OrtIoBinding": ours("CreateIoBinding", session), "char": "x"}
    sound |= {"OrtSessionOptions": ours("CreateSessionOptions"), "OrtRunOptions": ours("CreateRunOptions")}
    wrong, implemented = ours("CreateKeyValuePairs"), set(table.STRUCTS["OrtApi"]) - set(slots.missing("OrtApi"))
    tried = 0
    for name in implemented - {"CreateStatus"} | {place.partition(".")[2] for place in DEFINITIONS}:
        field = table.STRUCTS["OrtApi"][name]
        kinds = [kind.removeprefix("const ").removesuffix("*") for kind in field.parameters]
        given = [
            sound.get(kind, [0] * 8 if "*" in c.erased(whole) else 0)
            for kind, whole in zip(kinds, field.parameters, strict=True)
        ]
        if not field.returns_status:
            ours(name, *[None] * len(kinds))
        elif kinds and kinds[0] in sound and kinds[0] != "char":
            for first in (None, wrong, released):
                with fails("INVALID_ARGUMENT"):
                    ours(name, first, *given[1:])
                tried += 1
        for position in range(len(kinds) * field.returns_status):
            with contextlib.suppress(Failure):  # Some may be NULL. None may end the process.
                ours(name, *given[:position], None, *given[position + 1 :])
    assert tried > 300
    for call in [
        ("CreateSessionOptions", None),
        ("CreateSession", ours.env, None, None),
        ("SessionGetInputName", session, 0, None),
        ("SessionGetInputName", session, 0, wrong),
        ("AddSessionConfigEntry", sound["OrtSessionOptions"], "key", None),
        ("CreateTensorWithDataAsOrtValue", ours.cpu, None, 24, [2, 3], 2, FLOAT),
        ("CreateTensorWithDataAsOrtValue", ours.cpu, X.ctypes.data, 23, [2, 3], 2, FLOAT),
        ("Run", session, None, ["x"], [None], 1, ["y"], 1, [None]),
        ("Run", session, None, [None], [sound["OrtValue"]], 1, ["y"], 1, [None]),
        ("Run", session, None, ["x"], [sound["OrtValue"]], 1, ["y"], 1, None),
        ("Run", session, None, ["x"], [sound["OrtValue"]], 1, ["y"], 1, [wrong]),
    ]:
        with fails("INVALID_ARGUMENT"):
            ours(*call)


def test_sessions_and_runs_leak_nothing(ours):
    """The memory of so short a run, in a process that has run other tests, says nothing. The tool judges it."""
    assert set(soak_c_api.leaks(soak_c_api.growth(ours, 40, settling=10))) <= {"bytes"}


def test_a_planted_leak_is_found(ours):
    kept = []
    grown = soak_c_api.growth(ours, 300, 0, lambda api, model: kept.append(api("CreateSessionOptions")))
    assert {"handles", "objects"} <= set(soak_c_api.leaks(grown))
