"""Writes a finding as a case folder, with a script that shows it and needs only onnx and the backend."""

import dataclasses
import textwrap
from importlib import resources
from pathlib import Path
from string import Template

import onnx

from refrt._files import Drafts, Folder
from refrt.errors import InvalidInputError, quoted
from refrt.model.source import read_file
from refrt.values import dtypes
from refrt_conformance import folders
from refrt_conformance.backends import command_words, runs_on_refrt
from refrt_conformance.backends.base import as_bytes
from refrt_conformance.backends.ort_plugin import Registration
from refrt_conformance.backends.own import JIT_FAILED
from refrt_conformance.backends.plugin_names import IN_ONNXRUNTIME, split_options
from refrt_conformance.case import EXACT, Content, Tolerance
from refrt_conformance.comparison import mismatch
from refrt_conformance.diff.findings import Finding
from refrt_conformance.results import one_line

SCRIPT = "repro.py"
FILES = (*folders.FILES, r"model\.tflite", r"repro\.py")
_SIGNS_OF_A_CASE = ("model.*", "test_data_set_*", "data.json", SCRIPT)

# Each is the body of `prepare(disabled)`, which returns a function from feeds to outputs.
_REFRT = """
import warnings

import refrt

warnings.filterwarnings("error", $warning)
options = {"providers": $providers, "optimization": $level}
if disabled is not None:
    options.update({"disabled_passes": disabled} if disabled else {"optimization": "none"})
session = refrt.load(MODEL, **options)
return lambda feeds: list(map(session.run(feeds).get, [output.name for output in GRAPH.output]))
"""
_ORT_SESSION = """
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort

options = ort.SessionOptions()
if disabled == []:
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
session = ort.InferenceSession(MODEL, options, $providers, disabled_optimizers=set(disabled or ()))
"""
_ORT_PLUGIN_SESSION = """
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort

def devices():
    return [device for device in ort.get_ep_devices() if device.ep_metadata.get("library_path") == $path]

if not devices():
    ort.register_execution_provider_library($name, $path)
options = ort.SessionOptions()
if disabled == []:
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
for key, value in $entries.items():
    options.add_session_config_entry(key, value)
options.add_provider_for_devices([devices()[number] for number in $numbers], $options)
session = ort.InferenceSession(MODEL, options, disabled_optimizers=set(disabled or ()), enable_fallback=False)
"""
_ORT_RUN = "return lambda feeds: session.run(None, feeds)"
_ORT_RUN_RAW = """
import ctypes  # onnxruntime's Python API cannot pass these element types, so their bytes are copied.

def put(array):
    tensor = numpy_helper.from_array(array)
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
    ctypes.memmove(value.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return value

def get(value):
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=raw))

return lambda feeds: [get(y) for y in session.run_with_ort_values(None, {n: put(x) for n, x in feeds.items()})]
"""
_ONNX_REFERENCE = """
from onnx.reference import ReferenceEvaluator

evaluator = ReferenceEvaluator(MODEL)
return lambda feeds: evaluator.run(None, feeds)
"""
_OPENVINO = """
sys.modules["openvino_telemetry"] = None  # Its import then fails, and nothing is sent.
import openvino

compiled = openvino.Core().compile_model(MODEL, "CPU", {"EXECUTION_MODE_HINT": "ACCURACY"})
return lambda feeds: [np.array(y) for y in compiled(list(feeds.values())).values()]
"""
_LITERT = """
from ai_edge_litert.interpreter import Interpreter, OpResolverType

kernels = OpResolverType.AUTO if disabled is None else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
interpreter = Interpreter(str(HERE / "model.tflite"), experimental_op_resolver_type=kernels)

def run(feeds):
    fed = list(zip(dict.fromkeys(detail["index"] for detail in interpreter.get_input_details()), feeds.values()))
    for index, array in fed:
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for index, array in fed:
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    outputs = dict.fromkeys(detail["index"] for detail in interpreter.get_output_details())
    return [interpreter.get_tensor(index) for index in outputs]

return run
"""
_COMMAND = """
import shutil
import subprocess
import tempfile

folders = iter(sorted(HERE.glob("test_data_set_*")))

def run(feeds):
    with tempfile.TemporaryDirectory() as inputs, tempfile.TemporaryDirectory() as outputs:
        for path in next(folders).glob("input_*.pb"):
            shutil.copy(path, inputs)
        subprocess.run([*$words, MODEL, inputs, outputs], check=True, timeout=0.9 * TIMEOUT)
        messages = [(Path(outputs) / f"output_{number}.pb").read_bytes() for number in range(len(GRAPH.output))]
    readers = [READERS[value.type.WhichOneof("value") or "tensor_type"] for value in GRAPH.output]
    return [convert(kind.FromString(data)) for (kind, convert), data in zip(readers, messages)]

return run
"""
_STANDARD = """
import pkgutil

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.append(os.getcwd())
backend = pkgutil.resolve_name($name)
supports = getattr(backend, "supports_device", lambda device: True)
prepared = backend.prepare(onnx.load(MODEL), "CUDA" if supports("CUDA") and not supports("CPU") else "CPU")
return lambda feeds: prepared.run(list(feeds.values()))
"""


def target(folder: Path) -> Folder:
    return Folder(folder, FILES)


def checked_target(folder: Path) -> Folder:
    """A reproduction may replace an earlier one, but nothing else."""
    if folder.exists() and not folder.is_dir():
        raise InvalidInputError(f"{quoted(folder)} is a file.\nGive --repro a folder.")
    taken = [path for pattern in _SIGNS_OF_A_CASE for path in folder.glob(pattern)]
    if taken and not _is_repro(folder):
        held = f"a model or its data, such as {quoted(taken[0].name)}"
        raise InvalidInputError(f"{quoted(folder)} already holds {held}.\nGive --repro a folder of its own.")
    return target(folder)


def _is_repro(folder: Path) -> bool:
    script, first_line = folder / SCRIPT, _template().partition("\n")[0]
    return script.is_file() and read_file(script, len(first_line)) == first_line.encode()


def _template() -> str:
    return resources.files(__package__).joinpath("repro.py.in").read_text(encoding="utf-8")


def write_repro(folder: Path, backend: str, finding: Finding, timeout: float) -> None:
    with Drafts() as drafts:
        drafts.write_folder(target(folder), repro_files(backend, finding, timeout))


def repro_files(backend: str, finding: Finding, timeout: float) -> dict[str, bytes]:
    trial, content = finding.arbiter.trial, finding.arbiter.as_content()
    files = folders.case_files(dataclasses.replace(content, tolerance=_tolerance(finding, content)))
    if trial.is_tflite:
        files["model.tflite"] = as_bytes(trial.model)
    script = Template(_template()).substitute(
        backend=repr(backend),
        finding=ascii(one_line(f"{finding.fault.kind}: {finding.fault.detail}", 300)),
        optimizers=repr(None if finding.optimizers is None else list(finding.optimizers)),
        timeout=repr(timeout),
        prepare=textwrap.indent(_prepare_source(backend, content.model).strip(), "    "),
    )
    return files | {SCRIPT: script.encode(errors="backslashreplace")}


def _tolerance(finding: Finding, content: Content) -> Tolerance:
    """The widest of some tolerances under which the backend still fails, so that a sound one passes."""
    allowance = float(f"{finding.arbiter.largest_allowance(finding.standard):.1e}")
    runs = list(zip(finding.observation.outputs, content.data_sets, strict=False))
    choices = [Tolerance(rtol, atol) for atol in (allowance, allowance / 100, 0) for rtol in (1e-3, 1e-5)]
    failing = (t for t in choices if not runs or any(mismatch(got, due.expected, t) for got, due in runs))
    return next(failing, EXACT)


def _prepare_source(backend: str, model: onnx.ModelProto) -> str:
    if runs_on_refrt(backend):
        provider, options = split_options(backend.removeprefix("refrt").removeprefix(":"))
        providers = repr([(provider, options) if options else provider] if provider else None)
        level = "none" if provider == "reference" else "all"
        return Template(_REFRT).substitute(providers=providers, level=repr(level), warning=repr(JIT_FAILED))
    if backend in ("onnxruntime", "onnxruntime:cuda") or backend.startswith(IN_ONNXRUNTIME):
        codes = {value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)} - {0}
        raw = any(dtypes.from_code(code).type.__module__ != "numpy" for code in codes)
        return _ort_session_source(backend) + (_ORT_RUN_RAW if raw else _ORT_RUN)
    if backend.startswith("command:"):
        return Template(_COMMAND).substitute(words=ascii(command_words(backend)))
    others = {"onnx.reference": _ONNX_REFERENCE, "openvino": _OPENVINO, "litert": _LITERT}
    return others.get(backend) or Template(_STANDARD).substitute(name=repr(backend))


def _ort_session_source(backend: str) -> str:
    if backend.startswith(IN_ONNXRUNTIME):
        fields = vars(Registration.of(backend))
        return Template(_ORT_PLUGIN_SESSION).substitute({key: repr(value) for key, value in fields.items()})
    on_cuda = [("CUDAExecutionProvider", {"use_tf32": "0"})] if backend.endswith("cuda") else []
    return Template(_ORT_SESSION).substitute(providers=repr([*on_cuda, "CPUExecutionProvider"]))
