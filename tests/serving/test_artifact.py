"""Artifacts, and the keys that are made from them."""

import asyncio
import dataclasses
import hashlib

import pytest

import refrt
from refrt.serving import ModelArtifact, RunnerKey


def test_an_artifact_keeps_its_own_bytes_and_their_digest():
    source = bytearray(b"abc")
    artifact = ModelArtifact(source)
    source[0] = 0
    assert (artifact.data, artifact.size, len(artifact)) == (b"abc", 3, 3)
    assert artifact.digest == hashlib.sha256(b"abc").hexdigest()
    assert {artifact} == {ModelArtifact(memoryview(b"abc"))} != {ModelArtifact(b"abd")}
    with pytest.raises(dataclasses.FrozenInstanceError):
        artifact.data = b""


def test_files_and_the_async_forms(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"abc")
    assert ModelArtifact.from_file(path) == ModelArtifact(b"abc")
    assert asyncio.run(ModelArtifact.from_file_async(path)) == asyncio.run(ModelArtifact.create_async(b"abc"))
    with pytest.raises(refrt.InvalidModelError, match="no file"):
        ModelArtifact.from_file(tmp_path / "absent.onnx")
    with pytest.raises(refrt.InvalidInputError, match="from_file"):
        ModelArtifact(str(path))


def test_a_key_has_one_spelling():
    digest = ModelArtifact(b"").digest
    assert RunnerKey(digest, "cuda", 2) == RunnerKey(digest, "gpu:0", 2) != RunnerKey(digest, "gpu:0", 1)
    assert str(RunnerKey(digest, "gpu", 2)) == f"runner-v1;sha256={digest};device=gpu:0;pool=2"
    for arguments in (("abc",), (digest, "tpu"), (digest, "cpu", 0), (digest, "cpu", True)):
        with pytest.raises(refrt.InvalidInputError):
            RunnerKey(*arguments)
