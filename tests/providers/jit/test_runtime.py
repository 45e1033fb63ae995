"""Threads, forks, the disk cache, other targets and saved partitions."""

import concurrent.futures
import dataclasses
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import refrt
from refrt.compiler import disk_cache
from refrt.compiler.lowering.table import LOWERINGS
from refrt.compiler.traces import Launch
from refrt.ops import families
from refrt.providers.jit import provider, runner
from refrt.providers.jit.codegen import compiler
from refrt.providers.jit.codegen.command_loop import CommandLoop, Guest, Worker
from refrt.providers.jit.codegen.target import Target, host_targets
from refrt.providers.jit.kernels.frame import Kernel
from refrt.providers.jit.kernels.micro import Arithmetic, Micro
from refrt.providers.jit.machine import Machine
from tests.providers.jit.test_classical import ensemble, ml, svm_classifier
from tests.providers.jit.test_products import ATTENTION, attention_feeds
from tests.providers.jit.twins import TARGETS, load, random
from tests.support import ROOT, node_model, parse_model

AARCH64 = Target("neon", "aarch64-unknown-linux-gnu", "generic", "+neon", lanes=4, registers=32)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def network():
    graph = "g (float[n, 300] x) => (y) { h = MatMul(x, w)  g = Gelu(h)  y = Softmax(g) }"
    return parse_model(graph, w=random(300, 500))


def test_results_are_the_same_from_run_to_run_and_for_any_number_of_threads():
    feeds = {"x": random(70, 300)}
    results = [refrt.load(network(), threads=threads).run(feeds)["y"] for threads in (1, 2, 2, 5)]
    assert all(np.array_equal(result, results[0]) for result in results)


def test_concurrent_runs_with_differing_sizes():
    session, feeds = load(network()), [{"x": random(rows, 300)} for rows in range(1, 65)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(session.run, feeds * 3))
    assert all(np.array_equal(r["y"], session.run(f)["y"]) for r, f in zip(results, feeds * 3, strict=True))


def thread_ids():
    return {int(path.name) for path in Path("/proc/self/task").iterdir()}


def thread_state(thread):
    return Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(") ")[2][0]


@linux_only
def test_workers_inherit_the_affinity_and_fall_asleep():
    allowed, before = os.sched_getaffinity(0), thread_ids()
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert runner.default_threads() == 1
        refrt.load(network(), threads=7).run({"x": random(70, 300)})
    finally:
        os.sched_setaffinity(0, allowed)
    workers = thread_ids() - before
    assert len(workers) == 6
    assert all(os.sched_getaffinity(worker) == {min(allowed)} for worker in workers)
    for _ in range(2000):
        if all(thread_state(worker) == "S" for worker in workers):
            return
        time.sleep(0.01)
    pytest.fail("the workers never sleep")


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_its_own_workers():
    session, feeds = load(network()), {"x": random(70, 300)}
    expected = session.run(feeds)["y"]
    if (child := os.fork()) == 0:
        fine = False
        try:
            fine = np.array_equal(session.run(feeds)["y"], expected) and len(thread_ids()) == 2
        finally:
            os._exit(0 if fine else 1)
    assert os.waitpid(child, 0)[1] == 0


def run_in_new_process(model_path, cache, **options):
    """How many routines it compiled, and the sum of its result."""
    script = f"""
import numpy as np, refrt
from refrt.providers.jit.codegen.compiler import counts
y = refrt.load({str(model_path)!r}, threads=1, **{options!r}).run({{"x": np.ones((3, 300), np.float32)}})["y"]
print(counts["compiled"], y.sum().round(3))"""
    environment = os.environ | {"REFRT_CACHE_DIR": str(cache)}
    output = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    compiled, total = output.stdout.split()
    assert float(total) == 3
    return int(compiled)


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on where Linux puts new mappings")
def test_a_kernel_is_linked_beside_a_large_mapping():
    """One free page lies above 4 GiB of address space, and all others below it."""
    script = """
import ctypes, mmap, numpy as np, refrt
from tests.support import ROOT, parse_model
def run(operator):
    model = parse_model(f"g (float[n] x) => (y) {{ y = {operator}(x) }}")
    return refrt.load(model, providers=["jit"]).run({"x": np.ones(64, np.float32)})["y"]
def address(block):
    return ctypes.addressof(ctypes.c_char.from_buffer(block))
run("Exp")
large, pages = mmap.mmap(-1, 4 << 30), [mmap.mmap(-1, mmap.PAGESIZE)]
while address(pages[-1]) > address(large) and len(pages) < 30_000:
    pages.append(mmap.mmap(-1, mmap.PAGESIZE))
pages[0].close()
print(run("Tanh")[0])"""
    output = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert float(output.stdout) == pytest.approx(np.tanh(1))


def test_a_warm_cache_compiles_nothing_and_a_damaged_one_only_what_is_damaged(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(network().SerializeToString())
    compiled = run_in_new_process(path, tmp_path)
    files = sorted((tmp_path / "jit").iterdir())
    assert compiled == len(files) > 2
    files[0].write_bytes(files[0].read_bytes()[:-1] + b"?")
    files[1].write_bytes(files[2].read_bytes())
    assert run_in_new_process(path, tmp_path) == 2


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file", ""):
        monkeypatch.setenv("REFRT_CACHE_DIR", str(folder))
        disk_cache.write("jit", "key", b"code")
        assert disk_cache.read("jit", "key") is None
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_every_kind_of_kernel_compiles_for_aarch64(monkeypatch):
    objects = {}

    def cross_compile(machine, routines):
        objects.update(zip(routines, compiler.compile_objects(routines, AARCH64).values(), strict=True))
        return dict.fromkeys(routines, ("", 0))

    image, levels = random(1, 32, 6, 6), random(3, 9, dtype=np.uint8)
    blocks = random(5, 1, 16, dtype=np.uint8), random(5)
    four_bits = {"domain": "com.microsoft", "opset": 1, "constant": [1, 2], "K": 32, "N": 5, "block_size": 32}
    cases = [
        (parse_model(ATTENTION, scale=np.float32(0.25), lowest=np.float32(-1e4)), attention_feeds(1, 3, 3)),
        (network(), {"x": random(3, 300)}),
        node_model("Conv", [random(1, 32, 99, 99), random(32, 32, 3, 3)], constant=[1]),
        node_model("Conv", [image, random(32, 1, 3, 3)], constant=[1], group=32),
        node_model("Conv", [image, random(1, 32, 3, 3)], constant=[1]),
        node_model("MatMulInteger", [levels, random(9, 5, dtype=np.int8)], constant=[1]),
        node_model("Gather", [image, np.array([1, 2])], axis=3),
        node_model("CumSum", [image, np.array(1)], constant=[1]),
        node_model("ScatterElements", [image, np.zeros((1, 1, 1, 1), np.int64), random(1, 1, 1, 1)]),
        node_model("GRU", [random(2, 1, 3), random(1, 12, 3), random(1, 12, 4)], constant=[1, 2], hidden_size=4),
        *(node_model("MatMulNBits", [random(rows, 32), *blocks], **four_bits) for rows in (1, 24)),
        node_model("TopK", [random(2, 9), np.array([3])], outputs=2),
        ml("TreeEnsemble", random(70, 4), **ensemble(0, np.float32)),
        ml("SVMClassifier", random(2, 5), outputs=2, **svm_classifier([2, 2], calibrated=True)),
    ]
    monkeypatch.setattr(Machine, "link", cross_compile)
    for model, feeds in cases:
        (step,) = load(model)._runner.plans.main.executor.plan.steps
        step.program.machine.target = AARCH64
        inputs = [feeds[value.name] for value in step.partition.inputs]
        assert isinstance(step.program.prepare(inputs, None), Launch)
    cross_compile(None, [CommandLoop(), Worker(), Guest(), Micro.choose(AARCH64, Arithmetic.HALF_WEIGHTS, 16)])
    kinds = {kind for base in (compiler.Routine, Kernel, Micro) for kind in base.__subclasses__()} - {Kernel}
    only_for_x86 = {"ByteMicro", "LevelMicro", "Quantize"}  # An Arm CPU takes other kernels for those products.
    assert {kind.__name__ for kind in kinds - {type(routine) for routine in objects}} == only_for_x86
    assert all(code[:4] == b"\x7fELF" and code[18] == 183 for code in objects.values())


def test_an_unknown_target_or_option_is_refused():
    for options, message in (({"target": "z80"}, "cannot run the JIT target"), ({"speed": "11"}, "no option")):
        with pytest.raises(refrt.InvalidInputError, match=message):
            refrt.load(network(), providers=[("jit", options)])


@pytest.fixture(params=[True, False], ids=["embedded", "beside"])
def saved(request, tmp_path):
    path = tmp_path / "model_ctx.onnx"
    config = refrt.EpContextDumpConfig(enable=True, file_path=path, embed_mode=request.param)
    refrt.dump_session_ep_context(load(network()), config)
    return path


def test_a_saved_partition_runs_only_when_native_code_is_allowed(saved):
    with pytest.raises(refrt.RefrtError, match="allow_native_code"):
        refrt.load(saved)
    restored, feeds = refrt.load(saved, allow_native_code=True), {"x": random(9, 300)}
    assert [(p.operator, p.provider) for p in restored.placements] == [("com.microsoft::EPContext", "jit")]
    np.testing.assert_array_equal(restored.run(feeds)["y"], load(network()).run(feeds)["y"])


@pytest.mark.parametrize("saved", [False], indirect=True)
def test_a_saved_partition_brings_its_kernels(saved):
    assert run_in_new_process(saved, "", allow_native_code=True) == 1  # The command loop.


def test_another_cpus_partition_is_compiled_from_its_graph(tmp_path, monkeypatch):
    feeds, path = {"x": random(9, 300)}, tmp_path / "model_ctx.onnx"
    with monkeypatch.context() as elsewhere:
        other = dataclasses.replace(host_targets()[TARGETS[0]], name="other")
        elsewhere.setattr(provider, "choose_target", lambda name: other)
        refrt.load(network(), ep_context=refrt.EpContextDumpConfig(file_path=path))
    expected = load(network()).run(feeds)["y"]
    monkeypatch.setattr(compiler, "install", lambda key, code: pytest.fail("it links the other CPU's code"))
    restored = load(path, allow_native_code=True)
    np.testing.assert_array_equal(restored.run(feeds)["y"], expected)
    assert restored.counters.reference_fallbacks == 0


def test_a_saved_partition_runs_where_the_jit_cannot(saved, monkeypatch):
    feeds = {"x": random(9, 300)}
    monkeypatch.setattr(provider, "choose_target", lambda name: None)
    expected = refrt.load(network(), providers=["reference"]).run(feeds)["y"]
    np.testing.assert_array_equal(refrt.load(saved, allow_native_code=True).run(feeds)["y"], expected)


def test_a_partition_of_the_first_release_is_compiled_anew():
    """Its graph is y = Relu(x @ w) + 1, with w = [[1, -2], [3, -4]]."""
    session = refrt.load(Path(__file__).parents[2] / "data/first_release_ctx.onnx", allow_native_code=True)
    assert session.run({"x": np.float32([[1, 1], [-1, 0]])})["y"].tolist() == [[5, 1], [1, 3]]
    assert session.counters.compilations and not session.counters.reference_fallbacks


def test_a_damaged_partition_is_refused(saved):
    holder = max(saved.parent.iterdir(), key=lambda path: path.stat().st_size)
    content = bytearray(holder.read_bytes())
    content[len(content) // 2] ^= 1
    holder.write_bytes(content)
    with pytest.raises(refrt.InvalidModelError, match="damaged"):
        refrt.load(saved, allow_native_code=True)


def test_a_fault_in_tracing_gives_the_right_result_and_a_warning(monkeypatch):
    def broken(x):
        raise KeyError("slip")

    families.import_all("refrt.compiler.lowering")
    monkeypatch.setitem(LOWERINGS, ("", "Relu"), dataclasses.replace(LOWERINGS["", "Relu"], function=broken))
    model, feeds = node_model("Relu", [np.float32([-1, 2])])
    with pytest.warns(RuntimeWarning, match="JIT failed on valid inputs.*KeyError"):
        assert load(model).run(feeds)["y0"].tolist() == [0, 2]
