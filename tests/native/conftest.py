import pytest

from refrt_capi import library_path
from tests.capi.plugins import installed_library
from tools.soak_c_api import Api


@pytest.fixture(scope="session")
def real_library():
    return installed_library("onnxruntime", "capi/libonnxruntime.so.*")


@pytest.fixture(scope="session")
def ours():
    return Api(library_path())


@pytest.fixture(scope="session", params=["refrt", "onnxruntime"])
def api(request, ours):
    """A test that takes this holds for both libraries."""
    return ours if request.param == "refrt" else Api(request.getfixturevalue("real_library"))
