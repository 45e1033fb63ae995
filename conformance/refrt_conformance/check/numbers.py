"""Finds the first NaN, overflow or division by zero that reaches an output."""

import bisect
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from refrt.errors import RefrtError, listed, quoted
from refrt.model import graphs
from refrt.values import dtypes
from refrt.values.arrays import Value
from refrt_conformance.arbiter.error_models import Exact
from refrt_conformance.arbiter.error_table import error_model
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.overflow import DECIDING, find_overflow, outputs_that_depend
from refrt_conformance.arbiter.poles import POLES, at_pole
from refrt_conformance.arbiter.precision import STRICT
from refrt_conformance.arbiter.program import Compute
from refrt_conformance.check.findings import Finding, Kind, Severity
from refrt_conformance.check.run import Run
from refrt_conformance.comparison import is_float, tensors_in

DOMAIN_REMEDY = "Keep its input within the operator's domain, as with a small constant or a Clip before it."
_HIDE_NAN = DECIDING | {"Cast", "CastLike", "DynamicQuantizeLinear", "QuantizeLinear"}
_MASKING = frozenset({"Attention", "NGramRepeatBlock"})
"""They give masked scores as -inf."""


def first_trouble(run: Run, literal: LiteralRun) -> Finding | None:
    if not run.not_finite:
        return None
    order = list(run.not_finite)
    if all(node.op_type in _MASKING and not has_nan for node, has_nan in run.not_finite.items()) and all(
        not np.isposinf(x).any() for x in tensors_in(literal.outputs) if is_float(x)
    ):
        return None
    with np.errstate(all="ignore"):
        found = [*_overflow(literal), *_pole(run, literal)]
        if found:
            return min(reversed(found), key=lambda pair: order.index(pair[0]) if pair[0] in order else 0)[1]
        others = [*_hidden_nan(run, literal), *_handed_on(run, literal), *_absorbed_poles(run)]
    return min(others, key=lambda finding: finding.severity != Severity.ERROR, default=None)


def _spoils(node: ir.Node, deed: str, outputs: Sequence[str], remedy: str) -> Finding:
    deed = f"{deed}, and that spoils the output{'s' * (len(outputs) > 1)} {listed(outputs)}"
    return Finding.at(node, Severity.ERROR, Kind.NUMBERS, deed, remedy, outputs[0])


def _overflow(literal: LiteralRun) -> Iterator[tuple[ir.Node, Finding]]:
    if (found := find_overflow(literal, STRICT)) is None or found.hider is not None:
        return
    if found.kind == "overflow":
        deed, remedy = f"overflows {found.dtype}", "Keep that node in a wider type, or scale its input down."
    elif found.node.op_type.endswith("Softmax"):
        deed, remedy = "makes NaN", "A row is all -inf or holds +inf. Mask with a large finite number instead."
    else:
        deed, remedy = (
            "makes NaN, as from a division of zero by zero" if found.node.op_type == "Div" else "makes NaN",
            DOMAIN_REMEDY,
        )
    yield found.node, _spoils(found.node, deed, found.outputs, remedy)


def _pole(run: Run, literal: LiteralRun) -> Iterator[tuple[ir.Node, Finding]]:
    """An infinity counts if the outputs have fewer bad elements without it. One that Softmax turns into 0 does not."""
    poles = list(run.poles)
    if not poles or not any(_bad_counts(literal.outputs)):
        return
    mended = _bad_counts(_without_poles(literal, poles))

    def spoiled(count: int) -> list[str]:
        """The outputs that the first so many poles spoil."""
        counts = zip(run.program.output_names, _bad_counts(_without_poles(literal, poles[count:])), mended, strict=True)
        return [name for name, bad, unavoidable in counts if bad > unavoidable]

    first = bisect.bisect_left(range(len(poles)), True, key=lambda index: bool(spoiled(index + 1)))
    if first < len(poles):
        node = poles[first]
        yield node, _spoils(node, POLES[node.op_type][0], spoiled(first + 1), DOMAIN_REMEDY)


def _absorbed_poles(run: Run) -> Iterator[Finding]:
    live = graphs.ancestors(run.program.outputs)
    for node in (node for node in run.poles if node in live):
        deed = f"{POLES[node.op_type][0]}, though the infinity reaches no output"
        yield Finding.at(node, Severity.NOTE, Kind.NUMBERS, deed, "That is fine if a later node is meant to absorb it.")


def _without_poles(literal: LiteralRun, poles: Collection[ir.Node]) -> list[Value]:
    def step(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        results = compute(*inputs)
        if node not in poles:
            return results
        return [np.where(at_pole(node, inputs, results[0]), np.ones_like(results[0]), results[0])]

    try:
        return literal.again(step, double=False)
    except RefrtError:  # An index or a size came from that value.
        return literal.outputs


def _bad_counts(outputs: Sequence[Value]) -> list[int]:
    return [sum(int((~np.isfinite(x)).sum()) for x in tensors_in(output) if is_float(x)) for output in outputs]


def _hidden_nan(run: Run, literal: LiteralRun) -> Iterator[Finding]:
    """NaN leaves no trace in a label or an integer. It has reached one that changes with the number put in its place.

    So does an infinity that is cast to an integer.
    """
    for node in (node for node in run.breaches if node.op_type in _HIDE_NAN):
        has_nan = [run.not_finite[p] for value in graphs.operands(node) if (p := value.producer()) in run.not_finite]
        is_cast_to_integer = "Cast" in node.op_type and literal.types.get(node.outputs[0]) in dtypes.INTEGERS
        if not (has_nan if is_cast_to_integer else any(has_nan) and "Cast" not in node.op_type):
            continue
        changed = outputs_that_depend(literal, node)
        sources = graphs.ancestors(node.outputs, lambda _, operand: operand.producer() in run.not_finite)
        if changed and not _is_fed(run, has_nan=True):
            first = next(source for source in run.not_finite if source in sources)
            deed = "makes NaN" if run.not_finite[first] else POLES.get(first.op_type, ("makes infinity",))[0]
            yield _spoils(first, f"{deed}, which {graphs.describe_node(node)} hides", changed, DOMAIN_REMEDY)


def _is_fed(run: Run, has_nan: bool) -> list[str]:
    """The inputs that hold NaN, or else infinity."""
    test = np.isnan if has_nan else np.isinf
    return [name for name, value in run.feeds.items() if any(is_float(x) and test(x).any() for x in tensors_in(value))]


def _handed_on(run: Run, literal: LiteralRun) -> Iterator[Finding]:
    """What no node has made comes from a feed or from a weight."""
    for value, output in zip(run.program.outputs, literal.outputs, strict=True):
        if not any(_bad_counts([output])):
            continue
        has_nan = any(is_float(x) and np.isnan(x).any() for x in tensors_in(output))
        what, test = ("NaN", np.isnan) if has_nan else ("infinity", np.isinf)
        if fed := _is_fed(run, has_nan):
            message = f"the output {quoted(value.name)} holds {what}, as the input {quoted(fed[0])} does."
            yield Finding(Severity.NOTE, Kind.NUMBERS, message, "Check with finite inputs too.", value=value.name)
            continue
        sources = graphs.ancestors([value])
        nodes = [node for node, nan in run.not_finite.items() if node in sources and nan >= has_nan]
        readers = (
            (node, weight)
            for node in nodes
            for weight in node.inputs
            if weight is not None and is_float(content := graphs.constant(weight)) and test(content).any()
        )
        if reader := next(readers, None):
            node, weight = reader
            deed = f"reads {what} from the constant {quoted(weight.name)}"
            if not has_nan and (node.op_type in ("Add", "Sub") or isinstance(error_model(node), Exact)):
                deed += f", and the output {quoted(value.name)} holds infinity"
                yield Finding.at(node, Severity.NOTE, Kind.NUMBERS, deed, "That is fine for a mask.", value.name)
            else:
                yield _spoils(node, deed, [str(value.name)], "Export the weights again, in a type that holds them.")
        elif nodes:
            yield _spoils(nodes[0], f"makes {what}", [str(value.name)], DOMAIN_REMEDY)
