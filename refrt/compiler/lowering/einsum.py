"""Einsum as transposes, sums and matrix products, from the first operand to the last."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from refrt.compiler.ir.sizes import Shape, product
from refrt.compiler.ir.tensors import Tensor, broadcast_shapes, need
from refrt.compiler.lowering import reductions
from refrt.compiler.lowering.products import multiply
from refrt.compiler.lowering.table import Attributes, Site, lowers

_TERM = re.compile(r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?")


class _Labelled(NamedTuple):
    """The axes of an ellipsis are labelled by their distance from its end, in digits."""

    tensor: Tensor
    labels: list[str]

    def sizes(self, labels: Sequence[str]) -> Shape:
        return tuple(self.tensor.shape[self.labels.index(label)] if label in self.labels else 1 for label in labels)

    def arranged(self, labels: Sequence[str]) -> Tensor:
        """With one axis for each label: of size 1 where it has none, and summed over its other ones."""
        others = [axis for axis, label in enumerate(self.labels) if label not in labels]
        order = [self.labels.index(label) for label in labels if label in self.labels]
        summed = reductions.total(self.tensor, others).cast(self.tensor.dtype) if others else self.tensor
        return summed.transpose([*order, *others]).reshape(self.sizes(labels))


def _labels(term: str, spread: int) -> list[str]:
    head, ellipsis, tail = term.partition("...")
    return [*head, *map(str, reversed(range(spread if ellipsis else 0))), *tail]


def _contract(a: _Labelled, b: _Labelled, wanted: Sequence[str], site: Site) -> _Labelled:
    common = [label for label in a.labels if label in b.labels]
    batch, inner = [label for label in wanted if label in common], [label for label in common if label not in wanted]
    rows, columns = ([label for label in wanted if label in x.labels and label not in common] for x in (a, b))
    if not inner:
        labels = [label for label in wanted if label in a.labels + b.labels]
        return _Labelled(a.arranged(labels) * b.arranged(labels), labels)
    depth = broadcast_shapes(a.sizes(inner), b.sizes(inner))
    left = a.arranged(batch + rows + inner).broadcast_to((*a.sizes(batch + rows), *depth))
    right = b.arranged(batch + inner + columns).broadcast_to((*b.sizes(batch), *depth, *b.sizes(columns)))
    result = multiply(
        left.reshape([*a.sizes(batch), product(a.sizes(rows)), product(depth)]),
        right.reshape([*b.sizes(batch), product(depth), product(b.sizes(columns))]),
        site,
    )
    return _Labelled(result.reshape([*result.shape[:-2], *a.sizes(rows), *b.sizes(columns)]), batch + rows + columns)


def _odd_equation(node: ir.Node, attributes: Attributes) -> str | None:
    terms = re.split(",|->", attributes["equation"].replace(" ", ""))
    letters = [term.replace("...", "") for term in terms]
    plain = all(map(_TERM.fullmatch, terms)) and all(len(set(term)) == len(term) for term in letters)
    return None if plain else "it takes a diagonal, or its equation is not valid"


@lowers("Einsum", declines=_odd_equation)
def einsum(*inputs: Tensor, equation: str, site: Site) -> Tensor:
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    spreads = [x.rank - len(term.replace("...", "")) for x, term in zip(inputs, terms, strict=True)]
    operands = [_Labelled(x, _labels(term, spread)) for x, term, spread in zip(inputs, terms, spreads, strict=True)]
    if not arrow:
        result = "..." + "".join(sorted(label for label in given if label.isalpha() and given.count(label) == 1))
    wanted = _labels(result, max(spreads))
    need(all(len(labels) == x.rank for x, labels in operands), "a term does not fit its operand")
    need(set(wanted) <= {label for x in operands for label in x.labels}, "an output label is in no operand")
    total, *rest = operands
    while rest:
        operand, *rest = rest
        later = dict.fromkeys([*wanted, *(label for x in rest for label in x.labels)])
        total = _contract(total, operand, list(later), site)
    return total.arranged(wanted)
