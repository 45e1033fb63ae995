"""Tracing is linear in the number of nodes, however their open sizes add up. Its work is counted in calls."""

import cProfile
import pstats

import numpy as np
import pytest

from tests.providers.jit.twins import TARGETS, check, kernels_run, load, random, traces_of
from tests.support import parse_model

CONSTANTS = {"one": [1], "far": [1 << 60], "zeros": [0, 0, 0], "flat": [-1], "rows": [-1, 8]}
# Each link leads from the value @ to the value $, and reads an input x# with a number of rows of its own.
LINKS = {
    "append": "$ = Concat<axis = 0>(@, x#)",
    "prepend": "$ = Concat<axis = 0>(x#, @)",
    "compute between": "c# = Concat<axis = 0>(@, x#) $ = Neg(c#)",
    "reshape between": "c# = Concat<axis = 0>(@, x#) f# = Reshape(c#, flat) n# = Neg(f#) $ = Reshape(n#, rows)",
    "slice": "s# = Shape<end = 1>(x#) $ = Slice(@, s#, far)",
    "pad": "s# = Shape<end = 1>(x#) p# = Concat<axis = 0>(s#, zeros) $ = Pad(@, p#)",
    "add sizes": "s# = Shape<end = 1>(x#) t# = Shape<end = 1>(@) u# = Add(s#, t#) $ = ConstantOfShape(u#)",
}


def each(pattern, count, separator=", "):
    names = ({"#": str(number), "@": f"v{number}", "$": f"v{number + 1}"} for number in range(count))
    return separator.join(pattern.translate(str.maketrans(own)) for own in names)


def graph(nodes, count):
    inputs = f"float[n, 8] v0, {each('float[r#, 8] x#', count)}"
    return parse_model(f"g ({inputs}) => (v{count}) {{ {nodes} }}", **{k: np.int64(v) for k, v in CONSTANTS.items()})


def joined_and_split(count):
    sizes = f"{each('s# = Shape<end = 1>(x#)', count, ' ')} sizes = Concat<axis = 0>({each('s#', count)})"
    parts = f"whole = Concat<axis = 0>({each('x#', count)}) {each('p#', count)} = Split(whole, sizes)"
    return graph(f"{sizes} {parts} v{count} = Concat<axis = 0>(p1, {each('p#', count)})", count)


def multiplied_sizes(count):
    """Spelled out, the product would have 2 ** count terms."""
    links = each("s# = Shape<end = 1>(x#) d# = Sub(s#, one) k$ = Mul(k@, d#)", count, " ")
    return graph(f"kv0 = Identity(one) {links} v{count} = Neg(kv{count})", count)


MODELS = {name: lambda count, link=link: graph(each(link, count, " "), count) for name, link in LINKS.items()}
MODELS |= {"join and split": joined_and_split, "multiply sizes": multiplied_sizes}


def feeds(count, rows=lambda number: 2):
    return {"v0": random(200, 8)} | {f"x{number}": random(rows(number), 8, seed=number) for number in range(count)}


def calls(build, count):
    model, given, profile = build(count), feeds(count), cProfile.Profile()
    profile.runcall(lambda: load(model).run(given))
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("name", MODELS)
def test_long_sizes_give_right_results_in_linear_work(name):
    lengths = lambda number: 2, lambda number: 2 + number % 3 // 2, lambda number: 1 + number % 2
    check(MODELS[name](16), *(feeds(16, rows) for rows in lengths), targets=TARGETS[:1])
    assert calls(MODELS[name], 48) < 3.2 * calls(MODELS[name], 16)


@pytest.mark.parametrize("name", ["append", "prepend"])
def test_a_chain_of_concatenations_copies_each_part_once_and_serves_all_lengths(name):
    session = check(MODELS[name](30), feeds(30), feeds(30, lambda number: 1 + number % 5), targets=TARGETS[:1])
    assert len(kernels_run(session, feeds(30))) == 31
    assert traces_of(session) == 1
