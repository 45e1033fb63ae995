"""Helper processes give the code that this process would, and their failures cost only time."""

import sys

import pytest

from refrt.providers.jit.codegen import assembler

CPU = ("x86_64-unknown-linux-gnu", "x86-64", "")
TEXTS = {f"f{n}": f"define i64 @f{n}() {{\n ret i64 {n}\n}}" for n in range(6)}


@pytest.fixture
def compiled_here(monkeypatch):
    texts, object_code = [], assembler._object_code
    monkeypatch.setattr(assembler, "_START_COST", 1)
    monkeypatch.setattr(assembler, "_object_code", lambda text, cpu: texts.append(text) or object_code(text, cpu))
    return texts


def test_helpers_take_their_shares(compiled_here):
    shared = assembler.assemble(TEXTS, CPU, 3)
    assert len(compiled_here) == 2
    assert list(shared.items()) == list(assembler.assemble(TEXTS, CPU).items())
    assert len(set(shared.values())) == len(TEXTS)


@pytest.mark.parametrize("script", [None, "exit 1", "echo noise", "printf '%s{' \"$GREETING\""])
def test_what_a_helper_does_not_deliver_is_compiled_here(script, compiled_here, tmp_path, monkeypatch):
    if script is not None:
        (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "python").chmod(0o700)
    monkeypatch.setenv("GREETING", assembler._GREETING.decode())
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert list(assembler.assemble(TEXTS, CPU, 2)) == list(TEXTS)
    assert len(compiled_here) == len(TEXTS)


def test_a_fault_in_a_helpers_share_is_raised_here(compiled_here):
    with pytest.raises(RuntimeError, match="parsing error"):
        assembler.assemble({"good": TEXTS["f0"], "bad": "nonsense"}, CPU, 2)
