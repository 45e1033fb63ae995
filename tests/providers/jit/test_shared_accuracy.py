import pytest

from tests.ops.accuracy import CASES


@pytest.mark.parametrize("name", CASES)
def test_the_right_value(name):
    CASES[name].check("jit")
