from refrt.model.names import Names


def test_a_name_is_given_once():
    names = Names(["a", "a_2"])
    assert [names.fresh(wanted) for wanted in ("a", "a", "b", "a_1", "b")] == ["a_1", "a_3", "b", "a_1_1", "b_1"]
