from dataclasses import replace

import pytest

from refrt.providers.jit.codegen.target import host_targets

# Beside this machine's own, the code for CPUs that it can stand in for.
STAND_INS = {
    "avx512 without VNNI": {"byte_dot": False},
    "AVX-VNNI": {"lanes": 8, "registers": 16},
}


@pytest.fixture(params=[*host_targets(), *STAND_INS])
def target(request, monkeypatch):
    if request.param in STAND_INS:
        wide = host_targets().get("avx512")
        if wide is None or not wide.byte_dot:
            pytest.skip("it takes AVX-512 with VNNI")
        monkeypatch.setitem(
            host_targets(), request.param, replace(wide, name=request.param, **STAND_INS[request.param])
        )
    return request.param
