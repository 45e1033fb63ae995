"""Runs `refrt check` on models that tests make."""

import numpy as np
import onnx

from tests.cli.calling import call


def check(folder, model, *arguments, **feeds):
    onnx.save(model, folder / "model.onnx")
    if feeds:
        np.savez(folder / "feeds.npz", **feeds)
        arguments += ("--input", folder / "feeds.npz")
    return call("check", folder / "model.onnx", "--json", "-", *arguments)


def found(result, severity="error"):
    """The kind of each finding, and its node or else its value."""
    findings = result.report["findings"]
    return [(f["kind"], f["node"] or f["value"]) for f in findings if f["severity"] == severity]


def assert_sound(result):
    assert (result.status, found(result), found(result, "warning")) == (0, [], []), result.err


def assert_error(result, kind, place, *words):
    assert (result.status, found(result)) == (1, [(kind, place)]), result.err
    message = result.report["findings"][0]["message"]
    assert all(word in message for word in words) and message in result.err, message
