import numpy as np
import pytest

import refrt
from refrt import CapturePathKind, SeamReason
from tests.session.fakes import OPTS_OUT, ViewableTensor, fake_provider
from tests.session.models import bind_cache, branching, chain, decode_unbound, decoder, floats, perceptron, token
from tests.support import parse_model, relative_error

REGION, DEVICE_SEAM, HOST_SEAM = CapturePathKind


def load_on_fake(model, *operators, **behaviour):
    with fake_provider(*operators, **behaviour) as counts:
        return refrt.load(model, providers=["fake"]), counts


def reasons(captured):
    return {decline.node: decline.reason for decline in captured.report.declines}


@pytest.mark.parametrize("tensor_type", [None, ViewableTensor])
def test_a_bound_run_is_one_region(tensor_type):
    session, counts = load_on_fake(chain(), "Relu", "Neg", "Add", tensor_type=tensor_type)
    x, y = session.bind("x", shape=[2]), session.bind(output="y", shape=[2])
    captured = session.capture(bindings=[x, y])
    assert captured.captured and not captured.report.declines
    assert [(segment.kind, segment.nodes) for segment in captured.segments] == [(REGION, ("a", "b", "y"))]
    for value in (-1, -2):
        x.write(floats(value, 1))
        captured.replay()
        assert y.read().tolist() == [value, 0]
    assert (counts["runs"], counts["recordings"], counts["replays"], captured.launches) == (1, 1, 3, 3)
    assert y.transfers.copies == 0


@pytest.mark.parametrize("tensor_type", [None, ViewableTensor])
def test_replay_relaunches_regions_and_reruns_seams(tensor_type):
    session, counts = load_on_fake(chain(), "Relu", "Add", tensor_type=tensor_type)
    captured = session.capture({"x": floats(-1, 2)})
    assert [segment.kind for segment in captured.segments if segment.nodes] == [REGION, HOST_SEAM, REGION]
    assert reasons(captured) == {"b": SeamReason.KERNEL_OPTS_OUT}
    results = [captured.outputs, captured.replay({"x": floats(-3, 4)}), captured.replay({"x": floats(5, -6)})]
    assert [result["y"].tolist() for result in results] == [[-1, 0], [-3, 0], [0, -6]]
    assert (counts["runs"], captured.invalidations) == (2, 0)


def test_a_changed_binding_is_never_replayed_stale():
    session, _ = load_on_fake(chain(), "Relu", "Neg", "Add")
    x = session.bind("x", buffer=floats(-1, -2, -3), shape=[2])
    captured = session.capture(bindings=[x])
    other = session.bind("x", buffer=floats(-4, -5))
    assert captured.replay(bindings=[other])["y"].tolist() == [-4, -5] and captured.invalidations == 1
    x.shape = [3]
    assert captured.replay()["y"].tolist() == [-1, -2, -3] and captured.invalidations == 2
    assert (captured.segments[0].kind, captured.segments[0].reason) == (DEVICE_SEAM, SeamReason.NOT_WARMED)
    assert captured.replay()["y"].tolist() == [-1, -2, -3] and captured.segments[0].kind == REGION
    assert captured.replay({"x": floats(-9)}, bindings=[])["y"].tolist() == [-9] and captured.invalidations == 3


def test_a_replay_may_bind_what_was_fed_and_ignores_later_changes_to_the_dict():
    session, _ = load_on_fake(chain(), "Relu", "Neg", "Add")
    feeds = {"x": floats(-1, 2)}
    captured = session.capture(feeds)
    feeds.clear()
    assert captured.replay(bindings=[session.bind("x", buffer=floats(-3, 4))])["y"].tolist() == [-3, 0]
    assert captured.replay()["y"].tolist() == [-1, 0]


def test_repeated_replays_check_their_feeds_and_hand_out_copies():
    session, counts = load_on_fake(chain(), "Relu", "Neg", "Add")
    kept = session.bind(output="b", shape=[2])
    captured = session.capture({"x": floats(-1, 2)}, bindings=[kept])
    results = [captured.replay({"x": floats(-n, n)})["y"] for n in (3, 4)]
    assert kept.read().tolist() == [0, -4] and counts["runs"] == 1
    results += [captured.replay()["y"], captured.replay({"x": [-5]})["y"]]
    assert [y.tolist() for y in results] == [[-3, 0], [-4, 0], [-1, 0], [-5]]
    for _ in range(2):
        assert captured.replay()["y"].tolist() == [-1, 0] and kept.shape == (2,)
    for feeds in ({"x": np.zeros(2)}, {"z": floats(1, 2)}):
        with pytest.raises(refrt.InvalidInputError):
            captured.replay(feeds)
    session.close()
    with pytest.raises(refrt.InvalidInputError, match="closed"):
        captured.replay()


def test_a_replayed_state_advances():
    model = parse_model("g (float[1] old, float[1] x) => (float[1] new) { new = Add(old, x) }")
    session, _ = load_on_fake(model, "Add")
    total = session.bind("old", "new")
    captured = session.capture({"x": floats(1)}, bindings=[total])
    for x in (10, 100):
        captured.replay({"x": floats(x)})
    assert total.read() == 111 and captured.invalidations == 0


def test_a_flipped_branch_is_never_replayed_stale():
    session, _ = load_on_fake(branching(), "Relu", "Add")
    captured = session.capture({"x": floats(1), "flag": np.array(True)})
    assert reasons(captured) == {"b": SeamReason.CONTROL_FLOW_OR_SEQUENCE} and captured.outputs["y"] == -2
    assert captured.replay({"flag": np.array(False)})["y"].tolist() == [2, 2] and captured.invalidations == 1
    assert captured.replay({"x": floats(3)})["y"].tolist() == [-6]


def test_shapes_that_depend_on_data_are_seams():
    model = parse_model(
        """g (float[4] x, int64[2] sizes) => (int64[1, k] y, float[a, b] free, float[4] fixed) {
            found = NonZero(x) y = Neg(found) free = Reshape(x, sizes) own = Shape(x) fixed = Expand(x, own)
        }"""
    )
    session, _ = load_on_fake(model, "Shape", "Expand")
    captured = session.capture({"x": floats(0, 1, 0, 1), "sizes": np.array([2, 2])})
    open_output, open_input = SeamReason.UNRESOLVED_OUTPUT_SHAPE, SeamReason.UNRESOLVED_INPUT_SHAPE
    assert reasons(captured) == {"found": open_output, "y": open_input, "free": open_output}
    results = captured.replay({"x": floats(1, 1, 1, 0), "sizes": np.array([4, 1])})
    assert results["y"].tolist() == [[0, -1, -2]] and results["free"].shape == (4, 1)


@pytest.mark.parametrize(
    ("error", "reason"), [(OPTS_OUT, SeamReason.KERNEL_OPTS_OUT), (OSError("no graph"), SeamReason.RECORDING_FAILED)]
)
def test_a_run_that_is_not_capturable_has_a_report(error, reason):
    session, _ = load_on_fake(chain(), "Relu", "Neg", "Add", on_capture=error)
    captured = session.capture({"x": floats(-1)})
    assert not captured.captured and captured.outputs["y"] == -1
    assert captured.report.declines[0] == refrt.CaptureDecline("a", "Relu", "fake", reason, str(error))
    with pytest.raises(refrt.UnsupportedError, match=f'"a" .Relu. and 2 more, {reason}: {error}'):
        captured.replay()


def test_a_growing_cache_is_a_seam_and_advances_once_in_each_run():
    tokens = [3, 14, 15, 9, 26]
    session, _ = load_on_fake(decoder(), "Gather", "LayerNormalization", "Softmax")
    expected, _ = decode_unbound(lambda feeds: session.run(feeds).values(), tokens)
    cache = bind_cache(session, capacity=8)
    steps = [session.run(token(number), bindings=cache) for number in tokens[:2]]
    captured = session.capture(token(tokens[2]), bindings=cache)
    steps += [captured.outputs, *(captured.replay(token(number)) for number in tokens[3:])]
    assert relative_error(np.concatenate([step["logits"] for step in steps]), expected) < 1e-6
    assert reasons(captured)["present_key"] == reasons(captured)["attention"] == SeamReason.GROWING_DIMENSION
    assert (captured.launches, captured.invalidations, cache[0].shape[2]) == (3, 0, 5)


def test_the_jit_replays_without_planning_or_allocating():
    session, rng = refrt.load(perceptron(), providers=["jit"]), np.random.default_rng(0)
    x, y = np.zeros((2, 5, 16), np.float32)
    output = session.bind(output="y", buffer=y)
    captured = session.capture(bindings=[session.bind("x", buffer=x), output])
    assert [(segment.kind, segment.provider) for segment in captured.segments] == [(REGION, "jit")]
    for _ in range(2):
        x[...] = rng.standard_normal(x.shape)
        before = session.counters, session.cache_stats
        captured.replay()
        assert (session.counters, session.cache_stats) == before
        np.testing.assert_array_equal(y, session.run({"x": x})["y"])
    assert output.transfers.copies == 0
