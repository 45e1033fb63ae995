"""The optimizers of ai.onnx.preview.training. Gradient is a graph rewrite: see refrt/passes/gradient."""

import math
from collections.abc import Callable, Sequence

from refrt.errors import InvalidModelError
from refrt.ops.broadcasting import check_broadcast
from refrt.ops.checks import one_of, scalar
from refrt.ops.registry import op
from refrt.values.arrays import Array, namespace

_DOMAIN = "ai.onnx.preview.training"
_HOST = ("rate", "count")


@op("Adagrad", domain=_DOMAIN, host=_HOST)
def adagrad(
    rate: Array,
    count: Array,
    *tensors: Array,
    decay_factor: float,
    epsilon: float,
    norm_coefficient: float,
    output_count: int,
) -> tuple[Array, ...]:
    step = scalar(rate, "R") / (1 + scalar(count, "T") * decay_factor)

    def update(x: Array, gradient: Array, squares: Array) -> tuple[Array, ...]:
        gradient = norm_coefficient * x + gradient
        squares = squares + gradient * gradient
        return x - step * gradient / (namespace(x).sqrt(squares) + epsilon), squares

    return _update_each(update, tensors, 3, output_count)


@op("Adam", domain=_DOMAIN, host=_HOST)
def adam(
    rate: Array,
    count: Array,
    *tensors: Array,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
    output_count: int,
) -> tuple[Array, ...]:
    step, updates = scalar(rate, "R"), scalar(count, "T")
    if updates > 0:
        step *= math.sqrt(1 - beta**updates) / (1 - alpha**updates)

    def update(x: Array, gradient: Array, mean: Array, squares: Array) -> tuple[Array, ...]:
        gradient = norm_coefficient * x + gradient
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        moved = x - step * mean / (namespace(x).sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * moved, mean, squares

    return _update_each(update, tensors, 4, output_count)


@op("Momentum", domain=_DOMAIN, host=_HOST)
def momentum(
    rate: Array,
    count: Array,
    *tensors: Array,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
    output_count: int,
) -> tuple[Array, ...]:
    nesterov = one_of("mode", mode, ("standard", "nesterov")) == "nesterov"
    step, gain = scalar(rate, "R"), beta if scalar(count, "T") > 0 else 1

    def update(x: Array, gradient: Array, velocity: Array) -> tuple[Array, ...]:
        gradient = norm_coefficient * x + gradient
        velocity = alpha * velocity + gain * gradient
        return x - step * (gradient + alpha * velocity if nesterov else velocity), velocity

    return _update_each(update, tensors, 3, output_count)


def _update_each(
    update: Callable[..., tuple[Array, ...]], tensors: Sequence[Array], roles: int, output_count: int
) -> tuple[Array, ...]:
    """Inputs and outputs are grouped by role: all variables, then all gradients, and so on."""
    variables, rest = divmod(len(tensors), roles)
    if rest or output_count != variables * (roles - 1):
        raise InvalidModelError(
            f"each variable needs {roles} inputs and {roles - 1} outputs, but the node has {len(tensors)} inputs "
            f"after R and T, and {output_count} outputs."
        )
    for i in range(variables):
        check_broadcast(*tensors[i::variables])
    results = [update(*tensors[i::variables]) for i in range(variables)]
    return tuple(
        y.astype(x.dtype, copy=False)
        for role in zip(*results, strict=True)
        for x, y in zip(tensors, role, strict=False)
    )
