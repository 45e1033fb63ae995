"""Operators that run subgraphs: If, Loop, Scan and SequenceMap."""

import itertools
from collections.abc import Sequence

import numpy as np

from refrt.errors import InvalidInputError, InvalidModelError
from refrt.ops.checks import normalize_axis, one_of, require, scalar
from refrt.ops.operands import blank
from refrt.ops.registry import op
from refrt.ops.subgraphs import Subgraph
from refrt.values import dtypes
from refrt.values.arrays import Array, Value, describe, namespace, read_only
from refrt.values.sequence import TensorSequence

_TRUE = read_only(np.array(True))


@op("If", host=["cond"], widen=False, device=False)
def if_(cond: Array, *, then_branch: Subgraph, else_branch: Subgraph, output_count: int) -> tuple[Value, ...]:
    _check_output_count("then_branch", then_branch, output_count)
    _check_output_count("else_branch", else_branch, output_count)
    return tuple(then_branch() if scalar(cond, "the condition") else else_branch())


@op("Loop", host=["trip_count", "cond"], widen=False, device=False)
def loop(
    trip_count: Array | None = None, cond: Array | None = None, *state: Value, body: Subgraph
) -> tuple[Value, ...]:
    carried = len(state)
    collected = _collectors(body, leading=1 + carried)
    # With a trip count alone the spec ignores the body's condition. With neither, nothing else could end the loop.
    conditional = cond is not None or trip_count is None
    counter_shape, condition_shape = (_control_shape(body, position) for position in range(2))
    keep_going = _TRUE if cond is None else cond
    for iteration in itertools.count() if trip_count is None else range(scalar(trip_count, "the trip count")):
        if not _truth(keep_going):
            break
        results = body(
            np.array(iteration, np.int64).reshape(counter_shape), keep_going.reshape(condition_shape), *state
        )
        if conditional:
            keep_going = results[0]
        state = tuple(results[1 : 1 + carried])
        for steps, step in zip(collected, results[1 + carried :], strict=True):
            steps.append(step)
    return *state, *(_stacked(steps, body, 1 + carried + k) for k, steps in enumerate(collected))


@op("Scan", since=9, widen=False, device=False)
def scan(
    *inputs: Array,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None,
    scan_input_directions: Sequence[int] | None,
    scan_output_axes: Sequence[int] | None,
    scan_output_directions: Sequence[int] | None,
) -> tuple[Array, ...]:
    state, scanned = _state_and_scanned(inputs, num_scan_inputs)
    axes = _one_each("scan_input_axes", scan_input_axes, len(scanned))
    directions = _directions("scan_input_directions", scan_input_directions, len(scanned))
    rows = [
        namespace(x).moveaxis(x, normalize_axis(axis, x.ndim), 0)[::step]
        for x, axis, step in zip(scanned, axes, directions, strict=True)
    ]
    state, collected = _scan_rows(body, state, rows)
    axes = _one_each("scan_output_axes", scan_output_axes, len(collected))
    directions = _directions("scan_output_directions", scan_output_directions, len(collected))
    return *state, *(
        _stacked(steps[:: directions[k]], body, len(state) + k, axes[k]) for k, steps in enumerate(collected)
    )


@op("Scan", since=8, until=8, host=["sequence_lens"], widen=False, device=False)
def scan_batched(
    sequence_lens: Array | None,
    *inputs: Array,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] | None,
) -> tuple[Array, ...]:
    """In opset 8 every input has a batch axis first, and each batch entry is scanned alone, to its own length."""
    state, scanned = _state_and_scanned(inputs, num_scan_inputs)
    strides = _directions("directions", directions, len(scanned))
    require(
        all(x.ndim >= 2 and x.shape[:2] == scanned[0].shape[:2] for x in scanned),
        "all scan inputs must begin with the same batch and sequence axes.",
    )
    batch, longest = scanned[0].shape[:2]
    require(all(x.shape[:1] == (batch,) for x in state), f"each state must begin with the batch axis, of {batch}.")
    lengths = np.full(batch, longest) if sequence_lens is None else sequence_lens
    require(
        lengths.shape == (batch,) and ((lengths >= 0) & (lengths <= longest)).all(),
        f"sequence_lens must hold {batch} lengths from 0 to {longest}.",
    )

    finals: list[Sequence[Array]] = []
    collected = _collectors(body, leading=len(state))
    for entry, length in enumerate(lengths.tolist()):
        rows = [x[entry, :length][::stride] for x, stride in zip(scanned, strides, strict=True)]
        final, produced = _scan_rows(body, [x[entry, ...] for x in state], rows)
        finals.append(final)
        for steps, more in zip(collected, produced, strict=True):
            steps.extend(more)

    results = [np.stack(column) for column in zip(*finals, strict=True)] if batch else list(state)
    for k, steps in enumerate(collected):
        flat = _stacked(steps, body, len(state) + k)
        padded = np.full((batch, longest, *flat.shape[1:]), blank(flat.dtype), flat.dtype)
        padded[np.arange(longest) < lengths[:, None]] = flat
        results.append(padded)
    return tuple(results)


@op("SequenceMap", since=17, widen=False, device=False)
def sequence_map(
    sequence: TensorSequence, *others: Value, body: Subgraph, output_count: int
) -> tuple[TensorSequence, ...]:
    _check_output_count("body", body, output_count)
    require(
        all(len(x) == len(sequence) for x in others if isinstance(x, TensorSequence)),
        "all input sequences must have the same length.",
    )
    columns = [x if isinstance(x, TensorSequence) else itertools.repeat(x) for x in others]
    results = [body(*sample) for sample in zip(sequence, *columns, strict=False)]
    return tuple(
        TensorSequence([result[k] for result in results], dtype) for k, (dtype, _) in enumerate(body.declared_outputs)
    )


def _control_shape(body: Subgraph, position: int) -> tuple[int, ...]:
    """Loop's iteration number and condition are scalars, but a body may declare either as a list of one."""
    declared = body.declared_inputs
    return (1,) if position < len(declared) and len(declared[position].shape or ()) == 1 else ()


def _truth(condition: Value) -> bool:
    if getattr(condition, "dtype", None) != dtypes.BOOL or getattr(condition, "size", None) != 1:
        raise InvalidInputError(f"the condition must be one bool, but is {describe(condition)}.")
    return bool(condition.item())


def _check_output_count(name: str, graph: Subgraph, expected: int) -> None:
    if len(graph.declared_outputs) != expected:
        raise InvalidModelError(f"the node has {expected} outputs, but its {name} has {len(graph.declared_outputs)}.")


def _collectors(body: Subgraph, *, leading: int) -> list[list[Array]]:
    """An empty list for each scan output, that is, for each output of `body` after the `leading` ones."""
    count = len(body.declared_outputs)
    if count < leading:
        raise InvalidModelError(f"its body has {count} outputs, but needs {leading} to carry its state.")
    return [[] for _ in range(count - leading)]


def _state_and_scanned(inputs: Sequence[Array], num_scan_inputs: int) -> tuple[Sequence[Array], Sequence[Array]]:
    if not 1 <= num_scan_inputs <= len(inputs):
        raise InvalidModelError(f"num_scan_inputs is {num_scan_inputs}, but must be from 1 to {len(inputs)}.")
    return inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]


def _one_each(name: str, values: Sequence[int] | None, count: int) -> Sequence[int]:
    if values and len(values) != count:
        raise InvalidModelError(f"{name} must have {count} entries, but has {len(values)}.")
    return values or (0,) * count


def _directions(name: str, flags: Sequence[int] | None, count: int) -> list[int]:
    """The slice step that each flag stands for."""
    return [-1 if one_of(name, flag, (0, 1)) else 1 for flag in _one_each(name, flags, count)]


def _scan_rows(
    body: Subgraph, state: Sequence[Array], rows: Sequence[Array]
) -> tuple[Sequence[Array], list[list[Array]]]:
    """Run `body` along the first axis of `rows`, for the final state and the steps of each scan output."""
    lengths = [len(x) for x in rows]
    require(len(set(lengths)) == 1, f"the scan inputs must have one length along their axes, but have {lengths}.")
    collected = _collectors(body, leading=len(state))
    for position in range(lengths[0]):
        results = body(*state, *[x[position, ...] for x in rows])
        state = results[: len(state)]
        for steps, step in zip(collected, results[len(state) :], strict=True):
            steps.append(step)
    return state, collected


def _stacked(steps: Sequence[Value], body: Subgraph, position: int, axis: int = 0) -> Array:
    """One scan output. Without any step, only the body's declared type can tell its shape."""
    if not steps:
        dtype, declared = body.declared_outputs[position]
        shape = [size or 0 for size in declared or ()]
        shape.insert(0 if declared is None else normalize_axis(axis, len(shape) + 1), 0)
        return np.empty(shape, dtypes.FLOAT32 if dtype is None else dtype)
    first = steps[0]
    for iteration, step in enumerate(steps):
        if not hasattr(step, "shape"):
            raise InvalidInputError(f"a scan output must be a tensor, but output {position} is {describe(step)}.")
        if step.shape != first.shape or step.dtype != first.dtype:
            raise InvalidInputError(
                f"a scan output must keep its type and shape, but the body's output {position} is {describe(first)} "
                f"at first and {describe(step)} in iteration {iteration}."
            )
    return namespace(first).stack(steps, normalize_axis(axis, first.ndim + 1))
