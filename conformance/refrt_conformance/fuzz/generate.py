"""Makes one random graph, with its feeds, from a seed and a number."""

import itertools
from collections.abc import Callable

from refrt_conformance.arbiter.trial import Trial
from refrt_conformance.arbiter.validity import is_valid
from refrt_conformance.backends.base import as_proto
from refrt_conformance.fuzz import containers, control, elementwise, movement, others, products, rows, windows
from refrt_conformance.fuzz.builder import Builder
from refrt_conformance.fuzz.terms import FuzzTerm

# Each recipe with its weight.
RECIPES: dict[Callable[[Builder], FuzzTerm], int] = {
    elementwise.chain: 16,
    rows.reduction: 7,
    rows.softmax: 4,
    rows.norm: 5,
    rows.written_norm: 4,
    products.matmul: 8,
    products.gemm: 4,
    products.einsum: 1,
    products.attention: 5,
    products.quantized: 4,
    windows.convolution: 10,
    windows.transposed_convolution: 2,
    windows.pool: 5,
    windows.resample: 2,
    movement.transpose: 6,
    movement.reshape: 8,
    movement.slice_: 5,
    movement.concat: 4,
    movement.split: 3,
    movement.gather: 4,
    movement.stretch: 2,
    movement.pad: 2,
    movement.from_sizes: 3,
    movement.select: 1,
    others.recurrent: 2,
    others.scatter: 2,
    others.lookup: 2,
    others.rare_elementwise: 2,
    control.branch: 3,
    control.loop: 3,
    control.scan: 2,
    containers.sequence: 3,
    containers.text: 1,
}
_TRIES_PER_RECIPE = 8


def generate(seed: int, number: int, max_nodes: int = 30) -> Trial:
    """Recipes are added until a size is reached, so the last of them may take the graph beyond `max_nodes`."""
    for attempt in itertools.count():
        builder = Builder(f"{seed}/{number}/{attempt}")
        _grow(builder, builder.between(1, max_nodes))
        trial = builder.finish()
        if len(builder) and is_valid(as_proto(trial.model)):
            return trial
    raise AssertionError


def _grow(builder: Builder, size: int) -> None:
    # A few recipes are favoured in each graph, so that those meet one another often.
    weights = [weight * builder.choice([1, 1, 1, 1, 6]) for weight in RECIPES.values()]
    for recipe in builder.random.choices(list(RECIPES), weights, k=size * _TRIES_PER_RECIPE):
        with builder.attempt():
            builder.offer(recipe(builder))
        if len(builder) >= size:
            return
