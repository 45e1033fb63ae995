"""Control flow, sequences and gradients."""

import itertools

import numpy as np
from onnx import GraphProto

from tests.conformance.witnesses.derivations.evaluator import build, derives, evaluate, typed


@derives("SequenceInsert")
def sequence_insert(items, tensor, position=None, *, context):
    items, tensor = context.raw_inputs()[:2]
    place = len(items) if position is None else position.item()
    return [*items[:place], tensor, *items[place:]]


@derives("Loop")
def loop(count, condition, *state, body, context):
    state, rows = context.raw_inputs()[2:], []
    going = np.array(True if condition is None else condition.item())
    for step in itertools.count() if count is None else range(count.item()):
        if condition is not None and not going:
            break
        going, *results = context.call(body, np.array(step, np.int64), going, *state)
        state, row = results[: len(state)], results[len(state) :]
        rows.append(row)
    return (*state, *map(np.array, zip(*rows, strict=True)))


@derives("Scan", since=9)
def scan(*inputs, body, num_scan_inputs, context, **layout):
    def flag(name, place):
        return layout[f"scan_{name}"][place] if f"scan_{name}" in layout else 0

    state, scanned, rows = context.raw_inputs()[:-num_scan_inputs], context.raw_inputs()[-num_scan_inputs:], []
    scanned = [np.moveaxis(x, flag("input_axes", place), 0) for place, x in enumerate(scanned)]
    for step in range(len(scanned[0])):
        items = [x[-1 - step if flag("input_directions", place) else step] for place, x in enumerate(scanned)]
        results = context.call(body, *state, *items)
        state, row = results[: len(state)], results[len(state) :]
        rows.append(row)
    stacks = [
        np.stack(column[::-1] if flag("output_directions", place) else column, flag("output_axes", place))
        for place, column in enumerate(zip(*rows, strict=True))
    ]
    return (*state, *stacks)


@derives("Gradient")
def gradient(*inputs, xs, y, context, zs=()):
    """By central differences in float64, whose error is of the order of 1e-10."""
    step = 1e-5
    graph = GraphProto(node=[node for node in context.graph.node if node.op_type != "Gradient"], output=[{"name": y}])
    point = {name: x.astype(np.float64) for name, x in zip([*xs, *zs], inputs, strict=True)}

    def moved(name, index, distance):
        x = point[name].copy()
        x[index] += distance
        return evaluate(graph, point | {name: x}, context.opsets)[0].item()

    def slopes(name):
        return build(point[name].shape, lambda *at: (moved(name, at, step) - moved(name, at, -step)) / (2 * step))

    return tuple(typed(slopes(name), context.dtype(place)) for place, name in enumerate(xs))
