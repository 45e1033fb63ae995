import shutil

import pytest

import refrt_capi


@pytest.fixture(scope="session")
def own_library():
    if shutil.which("cc") is None:
        pytest.skip("no C compiler to build refrt's library")
    return refrt_capi.library_path()
