"""What is worth knowing of a model, though it is no fault."""

import collections
from collections.abc import Iterator, Sequence

from onnx import defs

from refrt.errors import printable, quoted
from refrt.model import graphs
from refrt.ops.registry import LATEST_OPSETS
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.open_questions import Openness
from refrt_conformance.arbiter.program import Program
from refrt_conformance.check.findings import Finding, Kind, Severity
from refrt_conformance.check.node_rules import SUCCESSORS


def unused_inputs(program: Program) -> Iterator[Finding]:
    read = {value for node in graphs.ancestors(program.graph.outputs) for value in node.inputs}
    for value in program.graph.inputs:
        if value not in read and value.const_value is None and not value.is_graph_output():
            message = f"no output depends on the input {quoted(value.name)}."
            remedy = "Remove it. If it should matter, the export has taken its example value for a constant."
            yield Finding(Severity.NOTE, Kind.UNUSED, message, remedy, value=value.name)


def other_operators(program: Program) -> Iterator[Finding]:
    users = collections.defaultdict(list)
    for node in program.graph.all_nodes():
        if node.domain not in LATEST_OPSETS or not (defs.has(node.op_type, node.domain) or node.op_type in SUCCESSORS):
            users[graphs.operator_name(node)].append(node)
    for name, (first, *rest) in users.items():
        message = (
            f"the operator {printable(name)} is outside the standard. It is in node {quoted(graphs.node_name(first))}"
        )
        message += f" and {len(rest):,} more." if rest else "."
        remedy = "Only some runtimes have it. For the others, export the model without it."
        yield Finding.blaming(first, Severity.NOTE, Kind.OPERATOR, message, remedy)


def open_results(literals: Sequence[LiteralRun]) -> Iterator[Finding]:
    questions = {node: question for literal in reversed(literals) for node, question in literal.questions.items()}
    for node, question in questions.items():
        if question.openness == Openness.RANDOM:
            deed, remedy = "draws random values", "If that is not meant, export the model in evaluation mode."
        else:
            deed = f"meets a case that the spec leaves open: {question.text}"
            remedy = "Runtimes may differ there. `refrt diff` shows whether two do."
        yield Finding.at(node, Severity.NOTE, Kind.OPEN, deed, remedy)
