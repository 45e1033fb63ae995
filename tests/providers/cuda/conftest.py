"""A test that takes `cupy` runs twice: on the stand-in, and on a GPU if there is one."""

import importlib
import os
import shutil
import zlib

import pytest

from refrt.providers.cuda import probe
from tests.providers.cuda.standin import package


@pytest.fixture(params=["stand_in", "on_gpu"])
def cupy(request):
    if request.param == "stand_in":
        return request.getfixturevalue("stand_in")
    if obstacle := probe(0):
        pytest.skip(f"no GPU: {obstacle}")
    return importlib.import_module("cupy")


@pytest.fixture
def stand_in():
    if shutil.which("g++") is None:
        pytest.skip("the stand-in compiles device kernels with g++, which is not installed")
    with package.installed() as module:
        yield module


def pytest_collection_modifyitems(config, items):
    """Each kernel is compiled for its very sizes, so only a sample of the JIT's cases runs unless all are asked for."""
    if "REFRT_ALL_TWINS" not in os.environ:
        twins = [item for item in items if "cuda/test_twins.py" in item.nodeid]
        dropped = {item for item in twins if zlib.crc32(item.name.encode()) % (20 if "stand_in" in item.name else 4)}
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]
