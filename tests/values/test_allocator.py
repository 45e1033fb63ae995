import numpy as np
import pytest

import refrt


def test_it_aligns_and_counts():
    allocator = refrt.cpu_allocator()
    before = allocator.counts
    view = allocator.allocate((3, 5), np.float16).numpy()[1:]
    assert not view.any() and (view.ctypes.data - 10) % 64 == 0
    assert allocator.counts.allocations == before.allocations + 1
    assert allocator.counts.live_bytes == before.live_bytes + 30
    del view
    assert (allocator.counts.frees - before.frees, allocator.counts.live_bytes) == (1, before.live_bytes)


def test_str_stands_for_the_string_type():
    assert refrt.cpu_allocator().allocate([2], str).tolist() == ["", ""]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((-1,), "f4"),
        (3, "f4"),
        ((1,), "nothing"),
        ((1,), "f4,(-1)"),
        ((1 << 40, 1 << 20), "f4"),
        ((0, 1 << 62, 4), "f4"),
    ],
)
def test_bad_requests_are_refused(shape, dtype):
    with pytest.raises(refrt.RefrtError):
        refrt.cpu_allocator().allocate(shape, dtype)
