"""RNN, GRU and LSTM: three cells, and one loop over directions and time."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from refrt import limits
from refrt.errors import InvalidModelError, listed, quoted
from refrt.ops.activations import elu, hard_sigmoid, leaky_relu, relu, scaled_tanh, sigmoid, softplus, softsign
from refrt.ops.checks import one_of, require, require_positive
from refrt.ops.data_checks import require_below
from refrt.ops.linalg import matmul
from refrt.ops.operands import require_shape
from refrt.ops.registry import op
from refrt.ops.sums import product
from refrt.values.arrays import Array, namespace

_Activation = Callable[[Array], Array]
_States = tuple[Array, ...]
_Step = Callable[[Array, _States], _States]
"""From one time step's projected input and the states before it, to the states after it. The hidden state is first."""

# Each function, with its defaults for the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (relu, ()),
    "tanh": (lambda x: namespace(x).tanh(x), ()),
    "sigmoid": (sigmoid, ()),
    "affine": (lambda alpha, beta, x: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": (lambda alpha, x: leaky_relu(x, alpha=alpha), (0.01,)),
    "thresholdedrelu": (lambda alpha, x: namespace(x).where(x >= alpha, x, 0), (1.0,)),
    "scaledtanh": (lambda alpha, beta, x: scaled_tanh(x, alpha=alpha, beta=beta), (1.0, 1.0)),
    "hardsigmoid": (lambda alpha, beta, x: hard_sigmoid(x, alpha=alpha, beta=beta), (0.2, 0.5)),
    "elu": (lambda alpha, x: elu(x, alpha=alpha), (1.0,)),
    "softsign": (softsign, ()),
    "softplus": (softplus, ()),
}

_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _bind_activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[_Activation]:
    """The alphas and betas go, in order, to the functions that take one."""
    supplies = iter(alphas), iter(betas)
    bound: list[_Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise InvalidModelError(f"its activation {quoted(name)} is not one of {listed(_ACTIVATIONS, 16)}.")
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        bound.append(functools.partial(function, *parameters))
    return bound


class _Direction(NamedTuple):
    """What a cell needs for one direction."""

    recurrence: Array
    """R, transposed: [hidden, gates * hidden]."""
    bias: Array
    """Rb. Wb is already in the projected input."""
    activations: Sequence[_Activation]
    peepholes: Array | None


@dataclass(kw_only=True)
class _Recurrence(ABC):
    """The attributes and the loop that the three operators share."""

    activation_alpha: Sequence[float] | None = None
    activation_beta: Sequence[float] | None = None
    activations: Sequence[str] | None = None
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0
    output_sequence: int = 0
    """Before opset 7, 0 allows a node to leave Y out. Any node may do so here, and one that names Y gets it."""

    gates: ClassVar[int]
    default_activations: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        one_of("layout", self.layout, (0, 1))
        one_of("output_sequence", self.output_sequence, (0, 1))
        if self.clip is not None:
            require_positive("clip", self.clip)
        direction = "forward" if self.direction == "foward" else self.direction  # GRU-1 misspells its default.
        self._backwards = _BACKWARDS[one_of("direction", direction, _BACKWARDS)]
        each, directions = len(self.default_activations), len(self._backwards)
        names = self.activations or self.default_activations * directions
        if len(names) not in (each * directions, each * 2):  # RNN's default names two, whatever the direction.
            raise InvalidModelError(f"it needs {each * directions} activations, but has {len(names)}.")
        bound = _bind_activations(names, self.activation_alpha or (), self.activation_beta or ())
        self._activations = [bound[:each], bound[each:]]

    def __call__(
        self,
        x: Array,
        w: Array,
        r: Array,
        b: Array | None = None,
        sequence_lens: Array | None = None,
        initial_h: Array | None = None,
    ) -> tuple[Array, ...]:
        return self.run_steps(x, w, r, b, sequence_lens, {"initial_h": initial_h})

    @abstractmethod
    def _cell(self, direction: _Direction) -> _Step: ...

    def _clipped(self, x: Array) -> Array:
        return x if self.clip is None else x.clip(-self.clip, self.clip)

    def run_steps(
        self,
        x: Array,
        w: Array,
        r: Array,
        b: Array | None,
        lengths: Array | None,
        initial: dict[str, Array | None],
        peepholes: Array | None = None,
    ) -> tuple[Array, ...]:
        xp, directions = namespace(x), len(self._backwards)
        require_shape("X", x, *(("batch", "sequence") if self.layout else ("sequence", "batch")), "input")
        x = x.swapaxes(0, 1) if self.layout else x
        steps, batch, _ = x.shape
        hidden = self._check_weights(x, w, r, b, peepholes)
        _check_lengths(lengths, batch, steps)
        starts = [self._initial_state(name, state, x, hidden) for name, state in initial.items()]
        width = self.gates * hidden
        b = xp.zeros((directions, 2 * width), x.dtype) if b is None else b
        limits.check_tensor_size((steps, directions, batch, hidden), x.itemsize)
        y = xp.zeros((steps, directions, batch, hidden), x.dtype)
        ends = []
        for d, backwards in enumerate(self._backwards):
            peephole = None if peepholes is None else peepholes[d]
            step = self._cell(_Direction(r[d].T, b[d, width:], self._activations[d], peephole))
            projected = matmul(x, w[d].T) + b[d, :width]
            ends.append(_unroll(step, projected, tuple(state[d] for state in starts), lengths, backwards, y[:, d]))
        finals = [xp.stack(states, axis=self.layout) for states in zip(*ends, strict=True)]
        return y.transpose(2, 0, 1, 3) if self.layout else y, *finals

    def _check_weights(self, x: Array, w: Array, r: Array, b: Array | None, peepholes: Array | None) -> int:
        """The hidden size."""
        directions = len(self._backwards)
        require_shape("R", r, directions, f"{self.gates} * hidden", "hidden")
        hidden: int = r.shape[2]
        require(self.hidden_size in (None, hidden), f"hidden_size is {self.hidden_size}, but R has {hidden} columns.")
        require_shape("R", r, directions, self.gates * hidden, hidden)
        require_shape("W", w, directions, self.gates * hidden, x.shape[2])
        require_shape("B", b, directions, 2 * self.gates * hidden)
        require_shape("P", peepholes, directions, 3 * hidden)
        return hidden

    def _initial_state(self, name: str, state: Array | None, x: Array, hidden: int) -> Array:
        """[directions, batch, hidden], whatever the layout."""
        directions, batch = len(self._backwards), x.shape[1]
        if state is None:
            return namespace(x).zeros((directions, batch, hidden), x.dtype)
        require_shape(name, state, *((batch, directions) if self.layout else (directions, batch)), hidden)
        return state.swapaxes(0, 1) if self.layout else state


def _check_lengths(lengths: Array | None, batch: int, steps: int) -> None:
    if lengths is not None:
        require_shape("sequence_lens", lengths, batch)
        require_below("sequence_lens", lengths, steps + 1)


def _unroll(
    step: _Step, projected: Array, states: _States, lengths: Array | None, backwards: bool, y: Array
) -> _States:
    """Fill `y` and give the last states. Past its length, a sequence keeps its states and leaves zeros in `y`."""
    if not y.size:  # An empty tensor may have any number of steps.
        return states
    xp = namespace(projected)
    shortest = longest = len(projected)
    running = None
    if lengths is not None and lengths.size:
        shortest, longest = int(lengths.min()), int(lengths.max())
        running = xp.asarray(lengths[:, None] > np.arange(longest))
    for t in reversed(range(longest)) if backwards else range(longest):
        new = step(projected[t], states)
        if running is None or t < shortest:
            states, y[t] = new, new[0]
        else:
            states = tuple(xp.where(running[:, t, None], *pair) for pair in zip(new, states, strict=True))
            y[t] = xp.where(running[:, t, None], new[0], 0)
    return states


@op("RNN", host=("sequence_lens",))
class RNN(_Recurrence):
    gates = 1
    default_activations = ("Tanh",)

    def _cell(self, direction: _Direction) -> _Step:
        recurrence, bias, (f,), _ = direction
        return lambda x, states: (f(self._clipped(x + product(states[0], recurrence) + bias)),)


@op("GRU", host=("sequence_lens",))
@dataclass(kw_only=True)
class GRU(_Recurrence):
    linear_before_reset: int = 0

    gates = 3
    default_activations = ("Sigmoid", "Tanh")

    def _cell(self, direction: _Direction) -> _Step:
        recurrence, bias, (f, g), _ = direction
        hidden = len(recurrence)
        gates, candidate = slice(2 * hidden), slice(2 * hidden, None)

        def step(x: Array, states: _States) -> _States:
            (h,) = states
            opened = f(self._clipped(x[:, gates] + product(h, recurrence[:, gates]) + bias[gates]))
            update, reset = opened[:, :hidden], opened[:, hidden:]
            if self.linear_before_reset:
                recalled = reset * (product(h, recurrence[:, candidate]) + bias[candidate])
            else:
                recalled = product(reset * h, recurrence[:, candidate]) + bias[candidate]
            return ((1 - update) * g(self._clipped(x[:, candidate] + recalled)) + update * h,)

        return step


@op("LSTM", host=("sequence_lens",))
@dataclass(kw_only=True)
class LSTM(_Recurrence):
    input_forget: int = 0

    gates = 4
    default_activations = ("Sigmoid", "Tanh", "Tanh")

    def __call__(
        self,
        x: Array,
        w: Array,
        r: Array,
        b: Array | None = None,
        sequence_lens: Array | None = None,
        initial_h: Array | None = None,
        initial_c: Array | None = None,
        p: Array | None = None,
    ) -> tuple[Array, ...]:
        return self.run_steps(x, w, r, b, sequence_lens, {"initial_h": initial_h, "initial_c": initial_c}, p)

    def _fed_back(self, hidden: Array) -> Array:
        """The hidden state as it enters the next step's product. A quantized LSTM rounds it."""
        return hidden

    def _cell(self, direction: _Direction) -> _Step:
        recurrence, bias, (f, g, h), peepholes = direction
        hidden = len(recurrence)
        entry, output, forget, candidate = (slice(i * hidden, (i + 1) * hidden) for i in range(4))

        def gate(sums: Array, part: slice, cell: Array) -> Array:
            return f(self._clipped(sums[:, part] if peepholes is None else sums[:, part] + peepholes[part] * cell))

        def step(x: Array, states: _States) -> _States:
            sums, cell = x + product(self._fed_back(states[0]), recurrence) + bias, states[1]
            admitted = gate(sums, entry, cell)
            retained = 1 - admitted if self.input_forget else gate(sums, forget, cell)
            cell = retained * cell + admitted * g(self._clipped(sums[:, candidate]))
            return gate(sums, output, cell) * h(cell), cell

        return step
