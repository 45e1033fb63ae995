"""Sizes that stand for any value, while a trace is made with one.

A `Size` acts as an int. Arithmetic builds a polynomial in the input sizes, and every comparison is answered for the
present inputs and recorded as a guard. A trace holds for all inputs that pass its guards.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

Dim: TypeAlias = "int | Size"
Shape: TypeAlias = tuple[Dim, ...]
Dims: TypeAlias = Sequence[Dim]
_Terms: TypeAlias = dict[tuple[int, ...], int]
"""Coefficients by monomial. A monomial is the sorted numbers of its atoms."""

_MAX_LENGTH = 24


class Size:
    """Never a constant: arithmetic that leaves one returns an int."""

    __slots__ = ("hint", "sizes", "terms", "typical")

    def __init__(self, sizes: "Sizes", terms: _Terms) -> None:
        self.sizes, self.terms = sizes, terms
        self.hint = _evaluate(terms, sizes.hints)
        """The value for the present inputs."""
        self.typical = _evaluate(terms, sizes.typicals)
        """The value if no input size were tiny. Choices that only affect speed go by it, so that they hold for all."""

    def __repr__(self) -> str:
        """As Python source."""
        parts = (
            "*".join([str(c)] * (c != 1 or not m) + [f"a{atom}" for atom in m]) for m, c in sorted(self.terms.items())
        )
        return f"({'+'.join(parts)})"

    def __add__(self, other: Dim) -> Dim:
        terms = dict(self.terms)
        for monomial, coefficient in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return self.sizes.polynomial(terms)

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int) and other in (0, 1):
            return self if other else 0
        terms: _Terms = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                monomial = tuple(sorted(left + right))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return self.sizes.polynomial(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return self.sizes.quotient(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return self.sizes.quotient(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | Size) and self.sizes.decide(self - other, "==")

    def __lt__(self, other: Dim) -> bool:
        return self.sizes.decide(self - other, "<")

    def __gt__(self, other: Dim) -> bool:
        return self.sizes.decide(other - self, "<")

    def __le__(self, other: Dim) -> bool:
        return not self > other

    def __ge__(self, other: Dim) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    __hash__ = None  # type: ignore[assignment]


class Sizes:
    """One trace's atoms (input sizes, and quotients and extremes of polynomials) and its guards."""

    def __init__(self) -> None:
        self.hints: list[int] = []
        self.typicals: list[int] = []
        self._atoms: dict[str, Size] = {}
        self._program: dict[str, None] = {}  # Definitions and guards, in order: a guard may protect a division.

    def symbol(self, source: str, hint: int) -> Size:
        """A size that the Python expression `source` reads from the list of inputs, `x`."""
        return self._atom(source, hint, max(hint, 16))

    def _atom(self, source: str, hint: int, typical: int) -> Size:
        if source not in self._atoms:
            self._program[f"a{len(self.hints)} = {source}"] = None
            self.hints.append(hint)
            self.typicals.append(typical)
            self._atoms[source] = Size(self, {(len(self.hints) - 1,): 1})
        return self._atoms[source]

    def polynomial(self, terms: _Terms) -> Dim:
        terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
        return Size(self, terms) if any(terms) else terms.get((), 0)

    def decide(self, difference: Dim, relation: str) -> bool:
        holds = hint(difference) == 0 if relation == "==" else hint(difference) < 0
        if isinstance(difference, Size):
            self._program[f"if {'not ' * holds}{difference} {relation} 0: return None"] = None
        return holds

    def quotient(self, dividend: Dim, divisor: Dim) -> Dim:
        if divisor == 0:
            raise ZeroDivisionError
        exact = _exact_quotient(_terms(dividend), _terms(divisor))
        if exact is not None:
            return self.polynomial(exact)
        if isinstance(divisor, int) and (whole := _terms(dividend).get((), 0) // divisor):
            return (dividend - whole * divisor) // divisor + whole  # So that equal quotients look equal.
        return self._atom(
            f"{dividend}//{divisor}", hint(dividend) // hint(divisor), typical(dividend) // (typical(divisor) or 1)
        )

    def extreme(self, choose: Callable[[int, int], int], a: Dim, b: Dim) -> Size:
        return self._atom(f"{choose.__name__}({a},{b})", choose(hint(a), hint(b)), choose(typical(a), typical(b)))

    def named(self, size: Size) -> Size:
        return self._atom(repr(size), size.hint, size.typical)

    def evaluator(self, wanted: Sequence[Dim]) -> Callable[[Sequence[object]], list[int] | None]:
        """A function from inputs to the values of `wanted`, or to None if a guard fails."""
        # The source holds only numbers and names made in this package, never text from a model.
        lines = [*self._program, f"return [{', '.join(map(repr, wanted))}]"]
        scope: dict[str, Callable[[Sequence[object]], list[int] | None]] = {}
        exec("def evaluate(x):\n " + "\n ".join(lines), scope)
        return scope["evaluate"]


def _terms(dim: Dim) -> _Terms:
    return dim.terms if isinstance(dim, Size) else {(): int(dim)} if dim else {}


def _evaluate(terms: _Terms, atoms: list[int]) -> int:
    total = 0
    for monomial, term in terms.items():
        for atom in monomial:
            term *= atoms[atom]
        total += term
    return total


def _exact_quotient(dividend: _Terms, divisor: _Terms) -> _Terms | None:
    """Long division of polynomials; None if anything remains."""

    def rank(monomial: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
        return len(monomial), monomial[::-1]

    rest, quotient, lead = dict(dividend), {}, max(divisor, key=rank)
    while rest:
        top = max(rest, key=rank)
        factors = list(top)
        for atom in lead:
            if atom not in factors:
                return None
            factors.remove(atom)
        if rest[top] % divisor[lead]:
            return None
        share = quotient[tuple(factors)] = rest[top] // divisor[lead]
        for monomial, coefficient in divisor.items():
            product = tuple(sorted((*monomial, *factors)))
            rest[product] = rest.get(product, 0) - share * coefficient
            if not rest[product]:
                del rest[product]
    return quotient


def hint(dim: Dim) -> int:
    return dim.hint if isinstance(dim, Size) else dim


def typical(dim: Dim) -> int:
    return dim.typical if isinstance(dim, Size) else dim


def same(a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal for all inputs. It records no guard."""
    if isinstance(a, Size) and isinstance(b, Size):
        return a.terms == b.terms
    return not isinstance(a, Size) and not isinstance(b, Size) and a == b


def matches(a: Dim, b: Dim) -> bool:
    """Equality, but a size that only happens to be 1 does not match the constant 1."""
    return same(a, b) or (not same(a, 1) and not same(b, 1) and a == b)


def shapes_match(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(matches, a, b))


def brief(dim: Dim) -> Dim:
    """The same size, as one atom if its polynomial has grown long.

    A chain of nodes may add to a size without end, and each would pay for all terms so far. Nothing cancels against an
    atom, so this is for where a size is handed on, and not for a step within a formula.
    """
    if isinstance(dim, Size) and len(dim.terms) + sum(map(len, dim.terms)) > _MAX_LENGTH:
        return dim.sizes.named(dim)
    return dim


def pinned(dim: Dim) -> int:
    """The present value, with a guard that it stays so."""
    value = hint(dim)
    if isinstance(dim, Size):
        dim.sizes.decide(dim - value, "==")
    return value


def _extreme(choose: Callable[[int, int], int], a: Dim, b: Dim) -> Dim:
    gap = a - b
    return gap.sizes.extreme(choose, a, b) if isinstance(gap, Size) else b + choose(gap, 0)


def smaller(a: Dim, b: Dim) -> Dim:
    """`min` without a guard."""
    return _extreme(min, a, b)


def larger(a: Dim, b: Dim) -> Dim:
    return _extreme(max, a, b)


def product(dims: Sequence[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def round_up(a: Dim, step: int) -> Dim:
    return ceil_div(a, step) * step
