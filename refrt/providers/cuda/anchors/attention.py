"""Products of two computed tensors, and attention."""

from refrt.compiler.backend import Scoring
from refrt.compiler.ir.anchors import Truncated, ValueProduct
from refrt.compiler.ir.formula import FormulaTerm, Sink
from refrt.compiler.ir.sizes import Dim, Size, ceil_div, hint, pinned, product, same
from refrt.compiler.ir.tensors import HALVES, Tensor
from refrt.compiler.ir.views import View
from refrt.providers.cuda.anchors import launcher as launching
from refrt.providers.cuda.anchors.epilogues import Epilogue, epilogue_of
from refrt.providers.cuda.anchors.launcher import Launcher, fills_its_buffer, is_inside, unwidened
from refrt.providers.cuda.anchors.linear import MOST_TERMS
from refrt.providers.cuda.anchors.products import multiply
from refrt.providers.cuda.anchors.softmax import scale_and_bias, softmax_in
from refrt.providers.cuda.commands import CUDNN, Choice
from refrt.providers.cuda.kernels.attention import Attention
from refrt.providers.cuda.kernels.attention_by_row import LARGEST_HEAD, launch_by_row
from refrt.providers.cuda.kernels.attention_in_tiles import launch_in_tiles, tiling_for
from refrt.providers.cuda.kernels.elementwise import launch_copy, launch_elementwise
from refrt.providers.cuda.kernels.formulas import needed_for, with_given
from refrt.providers.cuda.kernels.rows import launch_rows
from refrt.providers.cuda.kernels.writer import FEW_ROWS
from refrt.providers.cuda.weights import scalar_in
from refrt.values.dtypes import FLOAT32, INT64

_BUSY_BLOCKS, _MOST_PARTS, _LEAST_PART = 256, 16, 64
_GROWING_ROWS = 16
"""A product with so few rows is taken for a step of decoding, whose new length would need a new plan each time."""


class ScaledProduct(ValueProduct):
    """A product times `factor`, which reads narrow operands as they are. Its right side ends at the rows `counts`."""

    counts: Tensor | None

    def __init__(self, plain: ValueProduct, factor: float = 1) -> None:
        whole = plain.right
        right, self.counts = (whole.whole, whole.counts) if isinstance(whole, Truncated) else (whole, None)
        super().__init__(unwidened(plain.left), unwidened(right), plain.order, plain.band)
        self.inputs += tuple(filter(None, (self.counts, self.band and self.band.first)))
        self.dtype, self.factor = plain.dtype, factor


def launch_with_values(anchor: ScaledProduct, launcher: Launcher, sink: Sink) -> None:
    commands, scoring = launcher.commands, launcher.operands.scoring(anchor)
    if scoring is None:
        _multiply(launcher, launcher.operands.view(anchor.left), anchor, sink)
    elif attention := _as_attention(anchor, launcher, scoring):
        _attend(launcher, attention, sink)
    else:
        scores, weights = scoring
        assert isinstance(scores, ScaledProduct)
        products, left = commands.allocate(FLOAT32, scores.shape), commands.allocate(anchor.left.dtype, scores.shape)
        _multiply(launcher, launcher.operands.view(scores.left), scores, Sink.plain(products))
        launch_rows(commands, weights._replace(out=left).reading(products), scores.rank - 1)
        _multiply(launcher, left, anchor, sink)


def _multiply(launcher: Launcher, left: View, anchor: ScaledProduct, sink: Sink) -> None:
    right = launcher.operands.view(anchor.right)
    if anchor.counts is not None:
        right = _truncated(launcher, right, launcher.operands.view(anchor.counts))
    if anchor.factor != 1:
        factor = FormulaTerm("number", "float32", detail=repr(anchor.factor))
        sink = sink._replace(
            formula=with_given(
                sink.formula, [FormulaTerm("given", "float32"), factor, FormulaTerm("mul", "float32", (0, 1))]
            )
        )
    right = right.permuted([*range(right.rank - 2), right.rank - 1, right.rank - 2])
    multiply(launcher, left, right, sink, with_library=left.shape[-2] > _GROWING_ROWS)


def _truncated(launcher: Launcher, whole: View, counts: View) -> View:
    out, name = launcher.commands.allocate(whole.dtype, whole.shape), whole.dtype.name
    formula = (
        *(FormulaTerm("load", dtype, detail=position) for position, dtype in enumerate((name, "int64", "int64"))),
        FormulaTerm("less", "bool", (1, 2)),
        FormulaTerm("number", name, detail="0"),
        FormulaTerm("where", name, (3, 0, 4)),
    )
    operands = whole, View(None, INT64, (whole.shape[-2], 1), (1, 0)), counts
    launch_elementwise(launcher.commands, Sink(formula, tuple(view.broadcast(out.shape) for view in operands), out))
    return out


def _as_attention(anchor: ScaledProduct, launcher: Launcher, scoring: Scoring) -> Attention | None:
    (scores, weights), view, band = scoring, launcher.operands.view, anchor.band
    assert isinstance(scores, ScaledProduct)
    softmax = softmax_in(weights, anchor.right.dtype, masks=(band is not None) + (anchor.counts is not None))
    size, out_size = scores.left.shape[-1], anchor.shape[-1]
    if softmax is None or anchor.factor != 1 or scores.counts or size > LARGEST_HEAD or out_size > LARGEST_HEAD:
        return None
    *batch, queries, keys = scores.shape

    def matrices(x: View, rows: Dim, size: Dim) -> View:
        return x.with_axes(x.rank - 2, (rows, pinned(size)), x.strides[-2:], 2).broadcast((*batch, rows, pinned(size)))

    def per_row(x: Tensor | None) -> View | None:
        return view(x).broadcast(scores.shape) if x else None

    right = view(scores.right)
    return Attention(
        matrices(view(scores.left), queries, size),
        matrices(right.permuted([*range(right.rank - 2), right.rank - 1, right.rank - 2]), keys, size),
        matrices(view(anchor.right), keys, out_size),
        scores.factor,
        softmax.scores,
        weights.operands,
        softmax.undefined,
        softmax.sinks,
        per_row(anchor.counts),
        per_row(band.first if band else None),
        *(band[1:] if band else ()),
    )


def _attend(launcher: Launcher, attention: Attention, sink: Sink) -> None:
    commands, rows, length = launcher.commands, product(sink.out.shape[:-1]), attention.length
    sink = sink.mapped(lambda view: view.with_axes(view.rank - 1, attention.sizes[1:], view.strides[-1:]))
    if sink.out.shape[-2] <= FEW_ROWS:
        most = _MOST_PARTS if isinstance(length, Size) else min(_MOST_PARTS, pinned(ceil_div(length, _LEAST_PART)))
        launch_by_row(commands, attention, sink, max(min(_BUSY_BLOCKS // hint(rows), most), 1))
        return
    terms = [attention.formula[index] for index in needed_for(attention.formula, [len(attention.formula) - 1])]
    work, dtype = rows * length * sum(attention.sizes), attention.values.dtype
    if (isinstance(work, int) and work < launching.LEAST_WORK) or any(term.op == "take" for term in terms):
        launch_by_row(commands, attention, sink)
        return
    if epilogue_of(sink, dtype) != Epilogue():
        mixed = commands.allocate(FLOAT32, sink.out.shape)
        _attend(launcher, attention, Sink.plain(mixed))
        launch_elementwise(commands, sink.reading(mixed))
        return
    loaded = [attention.operands[int(term.detail)] for term in terms if term.op == "load"]
    inputs = {"left": attention.queries, "right": attention.keys, "values": attention.values}
    others = {f"mask {number}": view for number, view in enumerate(loaded) if scalar_in(view) is None}
    others |= {role: view for role in ("sinks", "counts", "first") if (view := getattr(attention, role))}
    inputs |= {role: view for role, view in others.items() if view.buffer is not None}
    choice = Choice("attention", inputs, sink.out, launcher.tolerance(dtype))
    _offer_cudnn(launcher, choice, attention, work)
    if (tiling := tiling_for(attention)) and (tiling.dtype in HALVES or length <= MOST_TERMS):
        with commands.way(choice, "generated in tiles"):
            launch_in_tiles(commands, attention, tiling, sink)
    with commands.way(choice):
        launch_by_row(commands, attention, sink)
    commands.choose(choice)


def _offer_cudnn(launcher: Launcher, choice: Choice, attention: Attention, work: Dim) -> None:
    """It takes a second to build a plan, for each new length, so it is asked only for much work."""
    q, k, v, out = attention.queries, attention.keys, attention.values, choice.out
    dtype, simple = q.dtype, scale_and_bias(attention.formula, attention.operands, q.dtype)
    if simple is None or dtype not in HALVES or any(view.dtype != dtype for view in (k, v, out)):
        return
    if attention.sinks or attention.counts or attention.first or work < 256 * launching.LEAST_WORK:
        return  # cuDNN skips the values that a causal mask hides, and so any NaN among them.
    scale, bias = simple

    def shared(view: View) -> View:
        """Without the last batch axis, if that only repeats keys and values for several heads of queries."""
        repeats = view.rank > 3 and same(k.strides[-3], 0) and same(v.strides[-3], 0)
        return view.sliced(view.rank - 3, 0, 1) if repeats else view

    def by_head(view: View) -> View:
        return _by_head(view) or by_head(launcher.copy(view))

    with launcher.commands.way(choice, CUDNN):
        inputs = {"left": by_head(q), "right": by_head(shared(k)), "values": by_head(shared(v)), "bias": None}
        if bias is not None:
            inputs["bias"] = by_head(launcher.for_library(_once_for_all_heads(bias)))
        result = out if fills_its_buffer(out) and _by_head(out) else launcher.commands.allocate(dtype, out.shape)
        launcher.commands.call(CUDNN, "attention", inputs, by_head(result), scale=scale * attention.factor)
        if result is not out:
            launch_copy(launcher.commands, result, out)


def _once_for_all_heads(bias: View) -> View:
    is_shared = bias.rank > 3 and bias.permuted(range(1, bias.rank - 2)).is_uniform
    return bias.with_axes(1, (1,), (0,), bias.rank - 3) if is_shared else bias


def _by_head(view: View) -> View | None:
    """As [batch, heads, length, size], if cuDNN can address it where it lies."""
    batch, *heads = view.shape[:-2] if view.rank > 3 else (1, *view.shape[:-2])
    repeats = any(same(stride, 0) and not same(size, 1) for size, stride in zip(view.shape, view.strides, strict=True))
    usable = is_inside(view) and view.is_dense_along(-1) and not repeats
    return view.reshaped((batch, product(heads), *view.shape[-2:])) if usable else None
