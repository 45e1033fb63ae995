"""Short ways to write small tensors, and to check a kernel's result."""

import numpy as np
import pytest

from refrt.errors import InvalidInputError


def f32(values):
    return np.array(values, np.float32)


def i32(values):
    return np.array(values, np.int32)


def i64(values):
    return np.array(values, np.int64)


def strings(values):
    return np.array(values, object)


def assert_exact(actual, expected):
    """Equal in type, shape and value. NaN equals NaN."""
    assert isinstance(actual, np.ndarray)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert repr(actual.tolist()) == repr(expected.tolist())


def refused(message, kind=InvalidInputError):
    return pytest.raises(kind, match=message)


def noise(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def signal(*values):
    """One image of one channel and one spatial axis."""
    return f32([[values]])


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
