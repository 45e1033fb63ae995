import dataclasses
import inspect
from importlib import metadata

import numpy as np
import onnx
import pytest
import threadpoolctl

import refrt
from refrt import InvalidInputError, SessionBuilder
from refrt.ops.registry import _FAMILIES_WITHOUT_PRODUCTS, all_operators
from refrt.session.options import Options
from tests.session.models import chain, floats
from tests.support import parse_model, run_onnxruntime


def wasteful():
    return parse_model(
        """g (float[2] x) => (float[2] y) {
            k = Add(one, one) a = Mul(x, k) b = Mul(x, k) c = Identity(b) dead = Neg(x) y = Add(a, c)
        }""",
        one=np.float32(1),
    )


def operators(session):
    return sorted(placement.operator for placement in session.placements)


def test_load_the_builder_and_the_options_agree():
    fields = {field.name for field in dataclasses.fields(Options)}
    defaults = {name: p.default for name, p in inspect.signature(refrt.load).parameters.items() if name in fields}
    assert set(defaults) == fields and Options.of(defaults) == Options()
    builder = SessionBuilder()
    for name, default in defaults.items():
        getattr(builder, name)(default)
    assert set(builder._given) == fields


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thread": 2}, 'no option "thread". Did you mean "threads"'),
        ({"threads": 0}, "whole number from 1"),
        ({"threads": True}, "whole number"),
        ({"threads": 1.5}, "whole number"),
        ({"optimization": "max"}, '"none", "basic" or "all"'),
        ({"precision": "float32"}, '"model" or "float64"'),
        ({"decode_precision": "fp8"}, "fp16"),
        ({"precision": "float64", "decode_precision": "fp16"}, "contradicts"),
        ({"device": "tpu"}, "device cannot be"),
        ({"device": "gpu:-1"}, "device cannot be"),
        ({"device": "explicit"}, "needs a list of providers"),
        ({"providers": "jit"}, "a list"),
        ({"providers": []}, "at least one"),
        ({"providers": ["jti"]}, "no provider"),
        ({"providers": [3]}, "pairs"),
        ({"providers": ["jit", "jit"]}, "twice"),
        ({"providers": ["reference", "jit"]}, "must be the last"),
        ({"providers": [("reference", {"fast": 1})]}, 'no option "fast"'),
        ({"disabled_passes": ["fold_constant"]}, 'Did you mean "fold_constants"'),
        ({"strict": "yes"}, "first_provider"),
        ({"allow_native_code": "false"}, "False or True"),
        ({"memory_limit": -1}, "whole number"),
        ({"kernel_cache_size": 0}, "whole number"),
        ({"operators": {}}, "OperatorRegistry"),
        ({"warmup": [(1, 2)]}, "a warm-up shape is a dict"),
        ({"ep_context": "a.onnx"}, "EpContextDumpConfig"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InvalidInputError, match=message):
        refrt.load(chain(), **options)


def test_an_installed_provider_that_cannot_be_imported_is_reported(monkeypatch):
    broken = metadata.EntryPoint("broken", "no_such_module:create_provider", "refrt.providers")
    monkeypatch.setattr("refrt.providers.registry.entry_points", lambda group: metadata.EntryPoints([broken]))
    with pytest.raises(refrt.ProviderError, match="no_such_module"):
        refrt.load(chain(), providers=["broken"])


def test_the_builder_parses_text_and_checks_at_once():
    builder = SessionBuilder(wasteful()).option("optimization", "none").option("threads", "1")
    session = builder.option("providers", "reference").option("profiling", "true").build()
    assert len(session.placements) == 6 and session.providers == ("reference",) and session.profile.phases
    assert len(builder.optimization(refrt.OptimizationLevel.BASIC).build().placements) == 2
    with pytest.raises(InvalidInputError, match="threads"):
        builder.option("threads", "many")
    with pytest.raises(InvalidInputError, match="no model"):
        SessionBuilder().build()


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("fold_constants", ["Add", "Add", "Mul"]),
        ("share_duplicates", ["Add", "Mul", "Mul"]),
        ("remove_identities", ["Add", "Identity", "Mul"]),
        ("remove_dead_nodes", ["Add", "Mul", "Neg"]),
    ],
)
def test_each_listed_pass_can_be_switched_off(name, left):
    assert name in [item.name for item in refrt.list_passes()]
    session = refrt.load(wasteful(), disabled_passes=[name])
    assert operators(session) == left
    assert session.run({"x": floats(1, 2)})["y"].tolist() == [4, 8]


def test_the_optimized_model_is_saved_and_the_original_is_kept(tmp_path):
    original, saved = tmp_path / "model.onnx", tmp_path / "optimized.onnx"
    onnx.save(wasteful(), original)
    session = refrt.load(original, optimized_model_path=saved)
    onnx.checker.check_model(saved, full_check=True)
    assert [node.op_type for node in onnx.load(saved).graph.node] == ["Mul", "Add"]
    assert run_onnxruntime(saved, {"x": floats(1, 2)})[0].tolist() == [4, 8]
    with pytest.raises(InvalidInputError, match="would replace"):
        session.save_optimized_model(original)
    with pytest.raises(InvalidInputError, match="is a path"):
        session.save_optimized_model(3)


def test_the_operator_families_that_need_no_bound_on_blas_exist():
    assert {operator.function.__module__ for operator in all_operators()} >= _FAMILIES_WITHOUT_PRODUCTS


def blas_threads():
    return {library["num_threads"] for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"}


@pytest.mark.skipif(not blas_threads(), reason="NumPy's BLAS has no threads to bound")
def test_threads_bound_blas_only_while_a_large_kernel_runs():
    seen, registry = [], refrt.OperatorRegistry()

    @registry.op("MatMul")
    def spy(a, b):
        seen.append(min(blas_threads()))
        return a @ b

    model = parse_model("g (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }")
    bounded, free = (refrt.load(model, operators=registry, threads=threads) for threads in (1, None))
    with threadpoolctl.threadpool_limits(2, "blas"):
        for session, size in ((bounded, 64), (bounded, 2), (free, 64)):
            session.run({"x": np.ones((size, size), np.float32)})
        assert seen == [1, 2, 2] and blas_threads() == {2}
