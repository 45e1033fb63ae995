"""Pooling and depthwise convolutions. A thread takes a few channels of one position."""

from collections.abc import Sequence

from refrt.compiler.commands import CommandList
from refrt.compiler.ir.formula import REDUCTIONS, Sink, identity_of
from refrt.compiler.ir.sizes import ceil_div, product
from refrt.compiler.ir.views import View
from refrt.ops.windows import Window
from refrt.providers.cuda.kernels.formulas import converted, literal, operation, store
from refrt.providers.cuda.kernels.prelude import C_TYPES
from refrt.providers.cuda.kernels.product import is_inside, windowed
from refrt.providers.cuda.kernels.writer import THREADS, Writer, unrolled, width_along

_UNROLLED_TAPS = 7


def launch_sliding(
    commands: CommandList,
    image: View,
    windows: Sequence[Window],
    padding: View,
    sink: Sink,
    *,
    reduction: str,
    dtype: str,
    weights: View | None,
) -> None:
    """The channels are the last axis of the image, the sink and `weights`, and the only one of `padding`."""
    width, (*outer, channels) = width_along([*sink.views, image], -1), sink.out.shape
    sizes, writer, taps = [*outer, channels // width], Writer(product(sink.out.shape)), windowed(image, windows)
    coordinates, (*at, step) = writer.unravel("index", sizes, "i")
    names = [f"tap{axis}" for axis in range(len(windows))]
    loops = "".join(
        f"\n#pragma unroll {min(w.kernel, _UNROLLED_TAPS)}\nfor (int {name} = 0; {name} < {w.kernel}; ++{name})"
        for name, w in zip(names, windows, strict=True)
    )
    inside = " && ".join(map(is_inside, [writer] * len(windows), windows, at[1:], names))
    factors, update = "", operation(REDUCTIONS[reduction], dtype, dtype, "sums[j]", "values[j]")
    if weights is not None:
        factors = writer.elements("factors", weights, [*names, "channel"], -1, width)
        update = f"multiply_add(values[j], {converted('factors.at[j]', weights.dtype.name, dtype)}, sums[j])"
    body = f"""
        const Index index = task * {THREADS} + threadIdx.x;
        if (index >= {writer.count(product(sizes))}) return;
        {coordinates}
        const Index channel = {step} * {width};
        {writer.elements("outside", padding, ["channel"], -1, width)}
        {C_TYPES[dtype]} sums[{width}], values[{width}];
        {unrolled("j", width)} sums[j] = {literal(identity_of(reduction, dtype), dtype)};
        {loops} {{
            {unrolled("j", width)} values[j] = {converted("outside.at[j]", padding.dtype.name, dtype)};
            if ({inside}) {{
                {writer.elements("x", taps, [*at, *names, "channel"], -1, width)}
                {unrolled("j", width)} values[j] = {converted("x.at[j]", image.dtype.name, dtype)};
            }}
            {factors}
            {unrolled("j", width)} sums[j] = {update};
        }}
        {store(writer, sink, [*at, "channel"], width, "sums[j]")}"""
    writer.launch(commands, "window", ceil_div(product(sizes), THREADS), body)
