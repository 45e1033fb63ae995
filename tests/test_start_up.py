"""A short script pays only for what its model needs."""

import gc
import json
import subprocess
import sys

import pytest

from refrt import _forks
from refrt._samples import digits
from refrt.compiler.lowering.table import LOWERINGS
from refrt.ops import families
from refrt.ops.registry import all_operators

UNNEEDED = ("refrt.ops.contrib", "refrt.compiler.lowering.contrib", "refrt.tflite.reader", "scipy")


def in_new_process(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True, timeout=300)
    return json.loads(done.stdout.splitlines()[-1])


def test_the_run_command_leaves_out_what_a_standard_model_does_not_need():
    modules = in_new_process(
        "import json, sys\nfrom refrt.cli import build_app\n"
        f"build_app()(['run', {str(digits.MODEL)!r}], standalone_mode=False)\nprint(json.dumps(list(sys.modules)))"
    )
    assert "refrt.providers.jit" in modules
    assert [name for name in modules if name.startswith(UNNEEDED)] == []


def test_each_operator_and_lowering_lies_where_a_new_process_looks_for_it(monkeypatch):
    families.import_all("refrt.compiler.lowering")
    homes = [(item.domain, item.name, item.function) for item in all_operators()]
    homes += [(*key, lowering.function) for key, lowering in LOWERINGS.items()]
    searched = []
    monkeypatch.setattr(families, "_import_modules", lambda package, nested: searched.append((package, nested)))
    for domain, name, function in homes:
        home = getattr(function, "func", function).__module__
        for root in ("refrt.ops", "refrt.compiler.lowering"):
            if home.startswith(f"{root}."):
                families.import_for(root, domain, name)
                package, nested = searched.pop()
                assert home.rpartition(".")[0] == package or (nested and home.startswith(package)), (name, home)


@pytest.mark.parametrize("collects", [True, False])
def test_an_import_leaves_the_collector_as_the_program_set_it(collects):
    (gc.enable if collects else gc.disable)()
    gc.freeze()
    try:
        with pytest.raises(ImportError), _forks.importing():
            assert not gc.isenabled()
            sys.modules["newcomer"] = sys
            _forks.imported("refrt.nothing")
        assert gc.isenabled() == collects
        assert gc.get_freeze_count() > 10_000
    finally:
        del sys.modules["newcomer"]
        gc.unfreeze()
        gc.enable()
