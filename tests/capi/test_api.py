"""The host's functions, called through their C pointers as a plugin calls them."""

import os
import runpy
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from refrt.errors import ProviderError
from refrt.model.source import open_model
from refrt.passes.inference import infer_shapes
from refrt_capi.abi import c, handles, native, slots, table
from refrt_capi.api import basics, kernel_calls, kernels, values, views
from refrt_capi.api.allocators import HOST_POOL
from refrt_capi.api.options import SessionOptions
from refrt_capi.api.streams import SyncStream
from tests.capi.plugins import W, model_of
from tests.support import ROOT, parse_model

C = table.CONSTANTS
KEEP = handles.Handle()


def address_of(name):
    struct, fields = next(item for item in table.FUNCTION_TABLES.items() if name in item[1])
    return fields[name], c.ffi.cast("uintptr_t*", slots.function_table(struct))[list(fields).index(name)]


def api(name, *arguments):
    """Calls a slot. The parameters that are left out receive its results."""
    field, address = address_of(name)
    results = [c.ffi.new(c.erased(kind)) for kind in field.parameters[len(arguments) :]]
    given = [KEEP.text(item) if isinstance(item, str) else item for item in arguments]
    returned = native.call(name, field, address, *given, *results)
    return returned if not results else results[0][0] if len(results) == 1 else [item[0] for item in results]


def items(prefix, name, owner):
    array = c.addresses(api(f"{prefix}_GetNum{name}", owner))
    api(f"{prefix}_Get{name}", owner, array, len(array))
    return list(array)


def names(infos):
    return [c.read_text(api("GetValueInfoName", info)) if info else None for info in infos]


def view_of(model):
    source = open_model(model)
    built = source.build()
    infer_shapes(built)
    return views.whole_graph(views.ModelView(built, source.path), built.graph)


def test_the_table_agrees_with_the_real_headers():
    headers = os.environ.get("REFRT_ORT_HEADERS")
    if not headers:
        pytest.skip("REFRT_ORT_HEADERS does not name the folder of onnxruntime 1.26's headers")
    subprocess.run([sys.executable, ROOT / "tools" / "abi_table.py", "check", headers], check=True)


def test_each_version_of_a_struct_has_its_known_length():
    def length(struct, version):
        return sum(field.since <= version for field in table.STRUCTS[struct].values())

    assert [length("OrtEpFactory", version) for version in (23, 24, 25, 26, 28, 29)] == [14, 18, 20, 20, 21, 21]
    assert [length("OrtEp", version) for version in (23, 24, 25, 26, 28, 29)] == [13, 15, 17, 22, 25, 26]
    assert [length(name, version) for name in ("OrtApi", "OrtEpApi") for version in (26, 29)] == [419, 425, 73, 74]


def test_every_slot_takes_or_fills_all_its_parameters():
    for place, (_, readers) in slots._definitions.items():
        struct, name = place.split(".")
        parameters = (table.STRUCTS | table.FUNCTION_TABLES | {"callback": table.CALLBACKS})[struct][name].parameters
        assert len(readers) <= len(parameters), place
        assert all(c.erased(kind).endswith("*") for kind in parameters[len(readers) :]), place


def test_versions_on_offer():
    assert api("GetApi", 1) == api("GetApi", table.NEWEST_API) != 0
    assert api("GetApi", table.NEWEST_API + 1) == 0


def test_a_missing_slot_names_itself():
    with pytest.raises(ProviderError, match=r"ORT_NOT_IMPLEMENTED.*OrtApi\.CreateThreadingOptions"):
        api("CreateThreadingOptions")
    with pytest.raises(ProviderError, match=r"OrtApi\.slot 428"):
        api("slot 428")


def test_the_page_of_missing_slots_is_current():
    tool = runpy.run_path(ROOT / "tools" / "missing_slots.py")
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["make_page"](), "run tools/missing_slots.py"


def test_a_status_is_a_block_with_its_code_and_message():
    status = c.ffi.cast("uintptr_t(*)(int, char*)", address_of("CreateStatus")[1])(3, b"gone")
    assert c.read_bytes(status, 9) == np.int32(3).tobytes() + b"gone\0"
    assert api("GetErrorMessage", status) == status + 4
    api("ReleaseStatus", status)


def test_a_kernel_fits_only_if_each_operand_has_a_type_that_it_takes():
    body = "y = com.microsoft.MatMulNBits<K = 16, N = 1, block_size = 16>(x, q, w)"
    model = parse_model(f"g (float[1, 16] x, uint8[1, 1, 8] q) => (y) {{ {body} }}", imports='"com.microsoft": 7', w=W)
    (node,) = view_of(model).nodes
    assert (node.since_version, node.by_name["bits"].value) == (1, 4)
    for code, fits in ((onnx.TensorProto.UINT8, True), (onnx.TensorProto.INT32, False)):
        assert kernels.Definition(constraints={"T1": {1}, "T2": {code}}).covers(node) == fits


def test_the_later_slots_that_plugins_rely_on():
    assert list(table.FUNCTION_TABLES["OrtApi"])[422:424] == ["GetExperimentalFunction", "KernelContext_GetSyncStream"]
    assert api("GetExperimentalFunction", "anything") == 0
    stream = SyncStream(0, 0)
    assert api("KernelContext_GetSyncStream", kernel_calls.KernelContext([], [], stream, None)) == stream.handle
    assert api("KernelContext_GetSyncStream", kernel_calls.KernelContext([], [], None, None)) == 0


def test_session_options_can_be_kept_as_a_clone():
    clone = api("CloneSessionOptions", SessionOptions({"key": "value"}))
    assert api("HasSessionConfigEntry", clone, "key") == 1
    api("ReleaseSessionOptions", clone)
    assert clone not in handles.owned


@pytest.mark.parametrize(
    ("name", "memory_type", "mem_type"),
    [("Cuda", "DEFAULT", "OrtMemTypeDefault"), ("CudaPinned", "HOST_ACCESSIBLE", "OrtMemTypeCPU")],
)
def test_both_ways_to_describe_memory_agree(name, memory_type, mem_type):
    gpu, memory_type = C["OrtMemoryInfoDeviceType_GPU"], C[f"OrtDeviceMemoryType_{memory_type}"]
    old = api("CreateMemoryInfo", name, 0, 1, C[mem_type])
    new = api("CreateMemoryInfo_V2", name, gpu, 0x10DE, 1, memory_type, 0, 0)
    assert api("CompareMemoryInfo", old, new) == 0
    for info in (old, new):
        api("ReleaseMemoryInfo", info)


def test_schemas_name_their_type_constraints():
    def listed(slot, owner, c_type):
        address, count = api(slot, owner)
        return list(c.ffi.cast(c_type, address)[0:count])

    assert api("GetOpSchema", "Nothing", 20, "") == api("GetOpSchema", "Relu", 0, "") == 0
    schema = api("GetOpSchema", "Reshape", 15, "ai.onnx")
    assert [api(f"OpSchema_Get{part}", schema) for part in ("SinceVersion", "NumInputs", "NumOutputs")] == [14, 2, 1]
    assert c.read_text(api("OpSchema_GetInputName", schema, 1)) == "shape"
    assert c.read_text(api("OpSchema_GetOutputName", schema, 0)) == "reshaped"
    assert (api("OpSchema_GetTypeConstraintCount", schema), api("OpSchema_GetInputTypeConstraint", schema, 1)) == (1, 0)
    (constraint,) = {api(f"OpSchema_Get{side}TypeConstraint", schema, 0) for side in ("", "Input", "Output")}
    assert c.read_text(api("OpSchemaTypeConstraint_GetTypeParamName", constraint)) == "T"
    assert "tensor(float)" in map(c.read_text, listed("OpSchemaTypeConstraint_GetAllowedTypes", constraint, "size_t*"))
    for side in ("Input", "Output"):
        assert listed(f"OpSchemaTypeConstraint_Get{side}Indices", constraint, "size_t*") == [0]
    with pytest.raises(ProviderError, match="ORT_INVALID_ARGUMENT"):
        api("OpSchema_GetInputName", schema, 2)
    api("ReleaseOpSchema", schema)


def test_a_value_of_unknown_type_is_a_tensor_of_undefined_elements():
    view = view_of(model_of("a = Relu(x) y = Neg(a)"))
    view.nodes[0].node.outputs[0].type = None
    tensor = api("CastTypeInfoToTensorInfo", api("GetValueInfoTypeInfo", view.nodes[0].outputs[0]))
    assert (api("GetTensorElementType", tensor), api("TensorTypeAndShape_HasShape", tensor)) == (0, False)


def test_paths_are_wide_on_windows(monkeypatch, tmp_path):
    onnx.save(model_of("y = Relu(x)"), path := tmp_path / "mödel.onnx")
    view = view_of(path)
    assert c.read_text(api("Graph_GetModelPath", view)) == str(path)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        assert c.ffi.string(c.ffi.cast("wchar_t*", api("Graph_GetModelPath", view))) == str(path)


class Failing:
    def __init__(self, error):
        self.error = error

    def __contains__(self, key):
        raise self.error

    get = __contains__


def test_no_exception_reads_as_success():
    options, pairs = SessionOptions({}), basics.KeyValuePairs()
    options.config = pairs.entries = Failing(RuntimeError("broken"))
    with pytest.raises(ProviderError, match="HasSessionConfigEntry: RuntimeError: broken"):
        api("HasSessionConfigEntry", options, "key")
    with pytest.raises(ProviderError, match="GetKeyValue: RuntimeError: broken"):  # It has no status to return.
        api("GetKeyValue", pairs, "key")
    options.config = Failing(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        api("HasSessionConfigEntry", options, "key")
    assert not any(isinstance(item, handles.Status) for item in handles.owned.values())


def test_misused_handles_are_reported_and_never_followed(violations):
    pairs = api("CreateKeyValuePairs")
    with pytest.raises(ProviderError, match="got an OrtKeyValuePairs"):
        api("Node_GetName", pairs)
    api("ReleaseKeyValuePairs", pairs)
    api("ReleaseKeyValuePairs", pairs)
    borrowed = values.from_array(W)
    api("ReleaseValue", borrowed)
    api("ReleaseValue", 0)
    with pytest.raises(ProviderError, match="NULL"):
        api("Node_GetName", 0)
    assert len(violations) == 3
    assert [
        word for word in ("wants an OrtNode", "released before", "does not own") if word not in str(violations)
    ] == []
    violations.clear()


def test_a_short_buffer_learns_the_size():
    options, size, buffer = SessionOptions({"key": "värde"}), c.ffi.new("size_t*", 3), c.ffi.new("char[16]")
    with pytest.raises(ProviderError, match="7 bytes"):
        api("GetSessionConfigEntry", options, "key", c.address_of(buffer), size)
    api("GetSessionConfigEntry", options, "key", c.address_of(buffer), size)
    assert (size[0], c.ffi.string(buffer).decode()) == (7, "värde")


def test_attributes_have_defaults_and_no_nul():
    graph = view_of(model_of('y = Resize<mode="linear", axes=[0, 1]>(x, , s)', s=np.float32([1, 1])))
    (node,) = items("Graph", "Nodes", graph)
    buffer = c.ffi.new("char[64]")

    def read(name, kind):
        attribute = api("Node_GetAttributeByName", node, name)
        size = api("ReadOpAttr", attribute, C[f"ORT_OP_ATTR_{kind}"], c.address_of(buffer), 64)
        return bytes(c.ffi.buffer(buffer, size))

    assert read("mode", "STRING") == b"linear"
    assert read("axes", "INTS") == np.int64([0, 1]).tobytes()
    assert read("cubic_coeff_a", "FLOAT") == np.float32(-0.75).tobytes()
    assert names(items("Node", "Inputs", node)) == ["x", None, "s"]
    assert api("Node_GetSinceVersion", node) == 19
    with pytest.raises(ProviderError, match="is STRING, not INT"):
        read("mode", "INT")
    with pytest.raises(ProviderError, match="ORT_NOT_FOUND"):
        read("colour", "INT")


def test_subgraphs_see_their_surroundings():
    branches = "then_branch = t() => (float[N, 3] p) { p = Mul(a, w) }, else_branch = e() => (q) { q = Neg(a) }"
    graph = view_of(model_of(f"a = Relu(x) y = If<{branches}>(c)", "float[N, 3] x, bool c", "float[N, 3] y"))
    relu, condition = items("Graph", "Nodes", graph)
    assert names(items("Node", "ImplicitInputs", condition)) == ["a", "w"]
    bodies, labels = c.addresses(2), c.addresses(2)
    api("Node_GetSubgraphs", condition, bodies, 2, labels)
    assert [c.read_text(label) for label in labels] == ["then_branch", "else_branch"]
    assert api("Graph_GetParentNode", bodies[0]) == condition
    assert api("Graph_GetParentNode", graph) == 0
    inner = items("Node", "Inputs", items("Graph", "Nodes", bodies[0])[0])
    assert [api("ValueInfo_IsFromOuterScope", info) for info in inner] == [True, True]
    assert [api("ValueInfo_IsConstantInitializer", info) for info in inner] == [False, True]

    (a,) = items("Node", "Outputs", relu)
    reader, position = c.addresses(1), c.ffi.new("int64_t[1]")
    api("ValueInfo_GetValueConsumers", a, reader, position, api("ValueInfo_GetValueNumConsumers", a))
    assert (reader[0], position[0], api("ValueInfo_GetValueProducer", a)) == (condition, -1, [relu, 0])
    tensor = api("CastTypeInfoToTensorInfo", api("GetValueInfoTypeInfo", a))
    sizes, symbols = c.ffi.new("int64_t[2]"), c.addresses(2)
    api("GetDimensions", tensor, sizes, 2)
    api("GetSymbolicDimensions", tensor, symbols, 2)
    assert (list(sizes), list(map(c.read_text, symbols))) == ([-1, 3], ["N", ""])

    part = api("Graph_GetGraphView", graph, c.addresses([relu]), 1)
    assert (names(items("Graph", "Inputs", part)), names(items("Graph", "Outputs", part))) == (["x"], ["a"])
    api("ReleaseGraph", part)


def test_external_data_and_metadata(tmp_path):
    big = np.arange(600, dtype=np.float32).reshape(3, 200)
    model = model_of("a = Add(x, w) y = MatMul(a, big)", outputs="y", big=big)
    model.metadata_props.add(key="owner", value="nobody")
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.bin", size_threshold=1000)
    graph = view_of(tmp_path / "m.onnx")
    small, large = items("Graph", "Initializers", graph)
    assert api("ValueInfo_GetExternalInitializerInfo", small) == 0
    info = api("ValueInfo_GetExternalInitializerInfo", large)
    file, offset, size = (
        api(f"ExternalInitializerInfo_Get{part}", info) for part in ("FilePath", "FileOffset", "ByteSize")
    )
    assert (tmp_path / c.read_text(file)).read_bytes()[offset : offset + size] == big.tobytes()
    assert c.read_bytes(api("GetTensorData", api("ValueInfo_GetInitializerValue", large)), size) == big.tobytes()
    api("ReleaseExternalInitializerInfo", info)

    metadata, allocator = api("Graph_GetModelMetadata", graph), api("GetAllocatorWithDefaultOptions")
    text = api("ModelMetadataLookupCustomMetadataMap", metadata, allocator, "owner")
    assert c.read_text(text) == "nobody"
    assert text in HOST_POOL.blocks
    api("AllocatorFree", allocator, text)
    assert text not in HOST_POOL.blocks
    api("ReleaseModelMetadata", metadata)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint2, ml_dtypes.float4_e2m1fn, np.float16, np.bool_])
def test_tensors_are_laid_out_as_in_a_model_file(dtype):
    array = (np.arange(15).reshape(5, 3).T % 4 - 2).astype(dtype)
    value = values.from_array(array)
    content = c.read_bytes(api("GetTensorData", value), api("GetTensorSizeInBytes", value))
    assert content == ir.Tensor(np.ascontiguousarray(array)).tobytes()
    result = values.allocate(array.shape, array.dtype)
    c.write_bytes(api("GetTensorMutableData", result), content)
    assert np.array_equal(values.to_array(result), array)


def test_an_element_is_found_by_its_coordinates():
    value = values.from_array(np.arange(6, dtype=np.int16).reshape(2, 3))
    assert c.read_bytes(api("TensorAt", value, c.ffi.new("int64_t[]", [1, 1]), 2), 2) == np.int16(4).tobytes()
    assert (api("IsTensor", value), api("IsSparseTensor", value), api("HasValue", value)) == (1, 0, 1)
    with pytest.raises(ProviderError, match=r"no element at \[0, 3\]"):
        api("TensorAt", value, c.ffi.new("int64_t[]", [0, 3]), 2)
    with pytest.raises(ProviderError, match=r"ORT_INVALID_ARGUMENT.*99, which is no element type"):
        api("CreateTensorAsOrtValue", api("GetAllocatorWithDefaultOptions"), c.ffi.NULL, 0, 99)


def test_string_tensors():
    source, target = values.from_array(np.array(["é", "", "abc"], object)), values.allocate((3,), np.dtype(object))
    buffer, offsets = c.ffi.new("char[]", api("GetStringTensorDataLength", source)), c.ffi.new("size_t[3]")
    api("GetStringTensorContent", source, c.address_of(buffer), len(buffer), offsets, 3)
    assert (bytes(c.ffi.buffer(buffer)), list(offsets)) == ("éabc".encode(), [0, 2, 2])
    api("FillStringTensor", target, c.addresses(map(KEEP.text, "xyz")), 3)
    assert values.to_array(target).tolist() == ["x", "y", "z"]


def test_an_output_has_one_valid_shape():
    context = kernel_calls.KernelContext([], [(np.dtype(np.float32), HOST_POOL)], None, None)

    def output(*shape):
        return api("KernelContext_GetOutput", context, 0, c.ffi.new("int64_t[]", shape), len(shape))

    with pytest.raises(ProviderError, match="no tensor has the shape"):
        output(2, -1)
    with pytest.raises(Exception, match="above the limit"):
        output(1 << 40, 1 << 20)
    assert output(2, 3) == output(2, 3)
    assert api("GetTensorData", output(2, 3)) % 64 == 0
    with pytest.raises(ProviderError, match="already"):
        output(3, 2)


@pytest.mark.parametrize(
    ("versions", "code", "covered"),
    [((14, 14), 1, True), ((7, 20), 1, True), ((7, 13), 1, False), ((7, 2**31 - 1), 1, False), ((14, 14), 7, False)],
)
def test_a_kernel_covers_its_versions_and_types(versions, code, covered):
    definition = kernels.Definition("Add", versions=versions, constraints={"T": frozenset({code})})
    assert definition.covers(view_of(model_of("y = Add(x, w)")).nodes[0]) == covered
