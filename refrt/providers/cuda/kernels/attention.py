"""What the two attention kernels share. Both keep a running peak and total, so no score reaches memory."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from refrt.compiler.ir.formula import Formula
from refrt.compiler.ir.sizes import Dim, pinned
from refrt.compiler.ir.views import View
from refrt.providers.cuda.kernels.formulas import Evaluation, literal
from refrt.providers.cuda.kernels.writer import Writer


class Undefined(enum.Enum):
    """Which rows of weights are zero, where the plain softmax would give NaN."""

    NONE = enum.auto()
    MASKED = enum.auto()
    """Those whose scores are all -inf."""
    ALL = enum.auto()


@dataclass(frozen=True)
class Attention:
    """softmax(formula(factor * queries @ keys.T)) @ values. All views start with the same batch axes."""

    queries: View
    """[batch..., queries, size]"""
    keys: View
    values: View
    """[batch..., keys, size], as the keys are."""
    factor: float
    formula: Formula
    operands: Sequence[View]
    """The formula's, as [batch..., queries, keys]. So are the views below, which are the same for all keys."""
    undefined: Undefined
    sinks: View | None = None
    """One more score, which has no value."""
    counts: View | None = None
    """The keys and values from there on are not read."""
    first: View | None = None
    before: int = -1
    after: int = -1
    """Query i sees so many keys before and after key `first + i`. A bound of -1 is none."""

    @property
    def length(self) -> Dim:
        return self.keys.shape[-2]

    @property
    def sizes(self) -> tuple[int, int]:
        """Those of a key and of a value."""
        return pinned(self.keys.shape[-1]), pinned(self.values.shape[-1])

    @property
    def scale(self) -> str:
        return literal(self.factor, "float32")

    def end(self, writer: Writer, batch: Sequence[str]) -> str:
        """That of the keys to read. A value that no query sees is read too, since zero times NaN is NaN."""
        end = writer.number(self.length)
        return f"smaller({end}, {writer.element(self.counts, [*batch, '0', '0'])})" if self.counts else end

    def seen(self, writer: Writer, batch: Sequence[str], query: str) -> tuple[str, str]:
        """The first key that a query sees, and the end of those, given `end`."""
        begin, end = "0LL", "end"
        if self.first is not None:
            own = f"{writer.element(self.first, [*batch, '0', '0'])} + {query}"
            begin = f"larger(0LL, {own} - {self.before})" if self.before >= 0 else begin
            end = f"smaller({end}, {own} + {self.after + 1})" if self.after >= 0 else end
        return begin, end

    def score(self, writer: Writer, at: Sequence[str], given: str, name: str) -> str:
        """Sets `name` to the score that the formula makes of a product."""
        last = len(self.formula) - 1
        return f"{{ {Evaluation(writer, self.formula, self.operands).declare([last], at, given)} {name} = t{last}; }}"

    def normalized(self, writer: Writer, row: Sequence[str], column: str, mixed: str) -> str:
        """Turns the sum `mixed` of one column into the result. `peak` and `total` are those of its whole row."""
        share = "total"
        if self.sinks is not None:
            share += f" + exp(widen({writer.element(self.sinks, [*row, '0'])}) - (peak == -INF ? 0 : peak))"
        divisor = "share" if self.undefined is Undefined.NONE else "share == 0 ? 1 : share"
        text = f"const float share = {share}; {mixed} /= {divisor};"
        if self.undefined is Undefined.ALL:  # Zero times infinity is NaN still.
            value = writer.element(self.values, [*row[:-1], "key", column])
            text += f"""if (share != share) {{
                {mixed} = 0;
                for (Index key = 0; key < {writer.count(self.length)}; ++key) {mixed} += 0 * widen({value});
            }}"""
        return f"{{ {text} }}"
