import numpy as np
import pytest

from refrt._feeds import interface, read_feed_sets, write_value
from refrt.errors import InvalidInputError
from tests.support import parse_model

INPUTS = interface(parse_model("g (float a, float b) => (float y) { y = Add(a, b) }"))[0]


def read(*paths):
    return [(feeds["a"].item(), feeds["b"].item()) for feeds in read_feed_sets(paths, INPUTS)]


def saved(folder, name, *values):
    for value in values:
        np.savez(folder / f"{name}{value}.npz", **{name: np.float32(value)})
    return [folder / f"{name}{value}.npz" for value in values]


def test_files_for_the_same_inputs_are_data_sets_and_others_are_shared(tmp_path):
    assert read(*saved(tmp_path, "a", 1), *saved(tmp_path, "b", 5)) == [(1, 5)]
    assert read(*saved(tmp_path, "a", 1, 2), *saved(tmp_path, "b", 5)) == [(1, 5), (2, 5)]
    assert read(*saved(tmp_path, "a", 1, 2), *saved(tmp_path, "b", 5, 6)) == [(1, 5), (2, 6)]
    with pytest.raises(InvalidInputError, match="do not pair up"):
        read(*saved(tmp_path, "a", 1, 2, 3), *saved(tmp_path, "b", 5, 6))


def test_each_data_set_of_a_case_is_read(tmp_path):
    for number in range(3):
        (folder := tmp_path / f"test_data_set_{number}").mkdir()
        for position, name in enumerate("ab"):
            write_value(folder / f"input_{position}.pb", np.array(number + position, np.float32), name)
    assert read(tmp_path) == [(0, 1), (1, 2), (2, 3)]
