import itertools
from collections import Counter

import pytest

from refrt_capi.check import holdings


@pytest.mark.parametrize(("swing", "leak"), [(0, 0), (592, 0), (-592, 0), (0, 160), (592, 160), (-592, 160)])
def test_a_heap_that_swings_is_no_leak_and_hides_none(monkeypatch, swing, leak):
    sizes = (10_000 + leak * window + swing * (window % 2) for window in itertools.count())
    monkeypatch.setattr(holdings, "_holdings", lambda memory: Counter({holdings._HEAP: next(sizes)}))
    assert bool(holdings.leaks("session", lambda: None, None, 5)) == bool(leak)
