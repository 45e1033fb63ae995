import operator

from hypothesis import assume, given
from hypothesis import strategies as st

from refrt.compiler.ir.sizes import Sizes, hint, larger, same, smaller

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max, smaller, larger]
leaves = st.one_of(st.sampled_from("ab"), st.integers(-5, 12))
trees = st.recursive(leaves, lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner), max_leaves=8)
pairs = st.tuples(st.integers(-9, 40), st.integers(-9, 40))


def value_of(tree, a, b):
    if isinstance(tree, tuple):
        return tree[0](value_of(tree[1], a, b), value_of(tree[2], a, b))
    return {"a": a, "b": b}.get(tree, tree)


@given(trees, pairs, st.lists(pairs, max_size=8))
def test_a_trace_gives_what_integers_give_wherever_its_guards_hold(tree, first, others):
    sizes = Sizes()
    try:
        result = value_of(tree, sizes.symbol("x[0]", first[0]), sizes.symbol("x[1]", first[1]))
    except ZeroDivisionError:
        assume(False)
    evaluate = sizes.evaluator([result])
    assert evaluate(first) == [hint(result)] == [value_of(tree, *first)]
    for inputs in others:
        assert evaluate(inputs) is None or evaluate(inputs) == [value_of(tree, *inputs)]


def test_exact_quotients_stay_polynomials():
    sizes = Sizes()
    a, b = sizes.symbol("x[0]", 3), sizes.symbol("x[1]", 5)
    assert same(a * b * 384 // (b * a * 32), 12)
    assert same((a + b) * (a + 1) * 4 // (a + 1), 4 * a + 4 * b)
