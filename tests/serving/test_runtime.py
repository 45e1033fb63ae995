"""Runtimes, and their retry on the CPU."""

import asyncio

import numpy as np
import pytest

import refrt
from refrt.serving import ModelState, Runtime
from tests.serving.gates import Gate, accumulator, artifact, feeds


@pytest.fixture(params=["blocking", "async"])
def run(request):
    if request.param == "blocking":
        return Runtime.run
    return lambda *arguments, **options: asyncio.run(Runtime.run_async(*arguments, **options))


def without_gpu(compile):
    def compiler(model, key):
        if key.device != "cpu":
            raise refrt.ProviderError("the GPU is gone")
        return compile(model)

    return compiler


def test_bytes_and_artifacts_share_one_entry(run):
    model = artifact(5)
    with Runtime("cpu", 2, **Gate().options) as runtime:
        assert (runtime.device, runtime.pool_size, runtime.fallback) == ("cpu", 2, "disabled")
        assert run(runtime, model, feeds(0)) == run(runtime, model.data, feeds(0)) == {"y": 5}
        cache = runtime.metrics().cache
        assert (cache.hits, cache.misses, cache.resident_bytes) == (1, 1, model.size)
        assert (runtime.clear(), asyncio.run(runtime.clear_async())) == (1, 0)


def test_without_fallback_the_failure_is_the_callers(run):
    runtime = Runtime("gpu", compiler=without_gpu(Gate().compile))
    with pytest.raises(refrt.ProviderError, match="GPU is gone"):
        run(runtime, artifact(), feeds(0))
    assert (runtime.metrics().cpu_fallbacks, runtime.metrics().cpu_cache.misses, runtime.first_error) == (0, 0, None)


def test_the_cpu_has_its_own_cache_and_the_first_error_stays_visible(run, caplog):
    runtime = Runtime("gpu", fallback="cpu", cpu_max_entries=1, cpu_max_bytes=999, compiler=without_gpu(Gate().compile))
    assert [run(runtime, artifact(offset), feeds(0))["y"] for offset in (1, 1, 2)] == [1, 1, 2]
    metrics = runtime.metrics()
    assert (metrics.cpu_fallbacks, metrics.cache.misses, metrics.cache.entries) == (3, 3, 0)
    cpu = metrics.cpu_cache
    assert (cpu.hits, cpu.misses, cpu.evictions, cpu.entries, cpu.byte_capacity) == (1, 2, 1, 1, 999)
    assert str(runtime.first_error) == str(runtime.last_error) == "the GPU is gone"
    assert runtime.first_error is not runtime.last_error
    assert caplog.text.count("the GPU is gone") == 1


def test_a_failure_of_both_shows_both(run):
    runtime = Runtime("gpu", fallback="cpu", compiler=without_gpu(Gate().compile))
    with pytest.raises(refrt.ProviderError, match="fell over") as caught:
        run(runtime, artifact(), feeds(-1))
    assert "the GPU is gone" in caught.value.__notes__[-1]


def test_a_failure_during_the_run_is_retried_without_the_preferred_providers(run):
    calls, operators = [], refrt.OperatorRegistry()

    @operators.op("Gate", domain="test", types=["x"], pure=False)
    def fails_once(x):
        calls.append(x)
        if len(calls) == 1:
            raise refrt.ProviderError("the device fell over")
        return x

    runtime = Runtime(fallback="cpu", operators=operators, providers=["reference"])
    assert run(runtime, artifact(3), feeds(1))["y"] == 4
    assert runtime.metrics().cpu_fallbacks == 1
    absent = Runtime(fallback="cpu", operators=operators, providers=["plugin:absent.so"])
    assert run(absent, artifact(3), feeds(1))["y"] == 4
    assert "absent.so" in str(absent.first_error)


def test_bad_input_is_not_retried(run):
    runtime = Runtime(fallback="cpu", **Gate().options)
    with pytest.raises(refrt.InvalidInputError, match="int64"):
        run(runtime, artifact(), {"x": np.float32(0)})
    with pytest.raises(refrt.InvalidModelError):
        run(runtime, b"no model", feeds(0))
    assert (runtime.metrics().cpu_fallbacks, runtime.metrics().cpu_cache.misses) == (0, 0)


def test_a_state_moves_to_the_cpu_with_its_caller(run):
    working = iter([True, False])

    def compiler(model, key):
        if key.device != "cpu" and not next(working):
            raise refrt.ProviderError("the GPU is gone")
        return refrt.load(model.data)

    runtime, state = Runtime("gpu", fallback="cpu", max_bytes=0, compiler=compiler), ModelState()
    assert [run(runtime, accumulator(), {"x": np.float32([[2]])}, state=state)["y"] for _ in range(2)] == [2, 4]
    assert runtime.metrics().cpu_fallbacks == 1


@pytest.mark.parametrize("options", [{"fallback": "gpu"}, {"device": "tpu"}, {"pool_size": 0}, {"cpu_max_entries": 0}])
def test_bad_options(options):
    with pytest.raises(refrt.InvalidInputError):
        Runtime(**options)
