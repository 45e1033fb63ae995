"""Operators that run subgraphs, and resource variables. What a subgraph assigns leaves it as one more output."""

from collections.abc import Sequence

import numpy as np

from refrt.errors import InvalidModelError, UnsupportedError
from refrt.tflite.call import TfliteCall
from refrt.tflite.graph import Body, Term
from refrt.tflite.inference import Shape
from refrt.tflite.operand import Operand, common_shape, expect
from refrt.tflite.operators.registry import Result, lowers, present
from refrt.values import dtypes


@lowers("STABLEHLO_COMPOSITE", takes_complex=True)
def composite(call: TfliteCall, *inputs: Operand | None) -> list[Operand]:
    """Its subgraph defines it. Its name and attributes only let a runtime substitute a kernel of its own."""
    return call.program.run(call.options.subgraph, present(inputs))


@lowers("CALL_ONCE")
def call_once(call: TfliteCall) -> list[Result]:
    call.program.initialize(call.options.subgraph)
    return []


@lowers("VAR_HANDLE")
def var_handle(call: TfliteCall) -> Operand:
    name = "/".join(filter(None, (call.options.container, call.options.shared_name)))
    return Operand(call.graph.constant(0), resource=f"variable/{name}")


def _variable(handle: Operand) -> str:
    if handle.resource is None:
        raise InvalidModelError("its first input must come from VAR_HANDLE.")
    return handle.resource


@lowers("READ_VARIABLE")
def read_variable(call: TfliteCall, handle: Operand) -> Term:
    return call.program.read(_variable(handle))


@lowers("ASSIGN_VARIABLE")
def assign_variable(call: TfliteCall, handle: Operand, value: Operand) -> list[Result]:
    call.program.variables[_variable(handle)] = value.term
    return []


def _truth(results: Sequence[Operand]) -> Term:
    expect(len(results) == 1 and results[0].dtype == dtypes.BOOL, "its condition must be one bool.")
    return results[0].term.reshape()


def _terms(values: Sequence[Operand]) -> list[Term]:
    """What passes through a node at run time. Handles do not: they are known while lowering."""
    if any(x.imaginary is not None for x in values):
        raise UnsupportedError("it is not implemented for complex tensors.")
    return [x.term for x in values if x.resource is None]


def _refilled(values: Sequence[Operand], terms: Sequence[Term]) -> list[Operand]:
    rest = iter(terms)
    return [x if x.resource is not None else Operand(next(rest)) for x in values]


def _expect_same_handles(first: Sequence[Operand], second: Sequence[Operand]) -> None:
    expect(len(first) == len(second), f"one path gives {len(first)} values, and another {len(second)}.")
    if [x.resource for x in first] != [x.resource for x in second]:
        raise UnsupportedError("it chooses among variables as it runs.")


@lowers("IF")
def if_then_else(call: TfliteCall, condition: Operand, *inputs: Operand | None) -> list[Operand]:
    program, arguments, chosen = call.program, present(inputs), _truth([condition])
    subgraphs = call.options.then_subgraph, call.options.else_subgraph
    if chosen.constant is not None:
        return program.run(subgraphs[not chosen.constant], arguments)
    before, branches = program.variables, []
    for subgraph in subgraphs:
        program.variables = dict(before)
        with call.graph.body() as body:
            results = program.run(subgraph, arguments)
            body.outputs = _terms(results)
        branches.append((body, results, program.variables))
    (then_body, results, then_variables), (else_body, else_results, else_variables) = branches
    _expect_same_handles(results, else_results)
    assigned = (*then_variables.items(), *else_variables.items())
    changed = sorted({name for name, term in assigned if term is not before.get(name)})
    for body, _, variables in branches:
        program.variables = variables
        body.outputs += map(program.read, changed)
    program.variables = before
    pairs = zip(then_body.outputs, else_body.outputs, strict=True)
    types = [(a.dtype, common_shape(a, b)) for a, b in pairs]
    outputs = call.graph.emit("If", [chosen], types, then_branch=then_body, else_branch=else_body)
    program.variables.update(zip(changed, outputs[len(outputs) - len(changed) :], strict=True))
    return _refilled(results, outputs)


@lowers("WHILE")
def while_loop(call: TfliteCall, *inputs: Operand | None) -> list[Operand]:
    """The body is lowered again until it assigns only variables that the loop carries, and keeps the shapes assumed."""
    program, values = call.program, present(inputs)
    proceed = _truth(program.run(call.options.condition_subgraph, values))
    before, first = program.variables, _terms(values)
    count, shapes = len(first), [term.known_shape for term in first]
    carried: list[str] = []
    while True:
        body = _iteration(call, values, carried, first, shapes)
        after, program.variables = program.variables, before
        # A variable without a value before the loop is the body's own.
        assigned = [name for name, term in after.items() if term is not before.get(name) and name not in carried]
        assigned = list(filter(program.has_value, assigned))
        looser = [common_shape(a, b) for a, b in zip(body.inputs[2:], body.outputs[1:], strict=True)]
        if looser == shapes and not assigned:
            break
        carried += assigned
        first += map(program.read, assigned)
        shapes = looser + [term.known_shape for term in first[len(looser) :]]
    types = [(term.dtype, shape) for term, shape in zip(first, shapes, strict=True)]
    outputs = call.graph.emit("Loop", [None, proceed, *first], types, body=body)
    program.variables.update(zip(carried, outputs[count:], strict=True))
    return _refilled(values, outputs)


def _iteration(
    call: TfliteCall,
    values: Sequence[Operand],
    carried: Sequence[str],
    first: Sequence[Term],
    shapes: Sequence[Shape | None],
) -> Body:
    """The body, and then the condition for the next round."""
    program, types = call.program, [(term.dtype, shape) for term, shape in zip(first, shapes, strict=True)]
    with call.graph.body((np.dtype(np.int64), ()), (dtypes.BOOL, ()), *types) as body:
        entering = body.inputs[len(body.inputs) - len(carried) :]
        program.variables = program.variables | dict(zip(carried, entering, strict=True))
        results = program.run(call.options.body_subgraph, _refilled(values, body.inputs[2:]))
        _expect_same_handles(values, results)
        proceed = _truth(program.run(call.options.condition_subgraph, results))
        body.outputs = [proceed, *_terms(results), *map(program.read, carried)]
    return body
