"""The traces of one partition: finds or makes one for a run's inputs, and fills in their sizes."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from refrt import limits
from refrt.compiler.backend import Backend, Built
from refrt.compiler.ir.sizes import Size, Sizes
from refrt.compiler.ir.tensors import UntraceableError
from refrt.compiler.region import Region
from refrt.compiler.tracer import Offer, Output, Tracer
from refrt.errors import LimitError
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

_MAX_TRACES = 16


@dataclass(frozen=True)
class Launch:
    """A trace with the sizes of certain inputs filled in."""

    trace: "Trace"
    words: Array
    address: int
    """That of the words."""
    arena_size: int
    outputs: Sequence[tuple[tuple[int, ...], DType]]
    contents: Mapping[int, Array]
    """The outputs that the host knows, by position."""


@dataclass(frozen=True)
class Fallback:
    """Why certain inputs run on the reference kernels."""

    reason: str
    foreseen: bool = True


UNUSUAL = Fallback("a kernel met an index or a value that it does not handle")


class Trace:
    """A back end's code, and its words with gaps for those that depend on the inputs' sizes."""

    def __init__(self, kind: Hashable, built: Built, outputs: Sequence[Output], sizes: Sizes) -> None:
        self.kind = kind
        """What the guards do not check: types, ranks and offered buffers."""
        self.code, self.outputs = built.code, outputs
        gaps = {position: word for position, word in enumerate(built.words) if isinstance(word, Size)}
        distinct = {repr(word): word for word in gaps.values()}
        numbers = {text: number for number, text in enumerate(distinct)}
        self._fixed = np.array([0 if isinstance(word, Size) else word for word in built.words], np.int64)
        self._gaps = np.array(list(gaps), np.intp)
        self._fillers = np.array([numbers[repr(word)] for word in gaps.values()], np.intp)
        self._count = len(distinct)
        shapes = [size for output in outputs for size in output.shape]
        self._known = {position: output.content for position, output in enumerate(outputs) if output.content}
        elements = [element for content in self._known.values() for element in content]
        self._evaluate = sizes.evaluator([*distinct.values(), built.arena_size, *shapes, *elements])

    def fill(self, arrays: Sequence[Array]) -> Launch | None:
        """None if the arrays fail a guard."""
        values = self._evaluate(arrays)
        if values is None:
            return None
        words = self._fixed.copy()
        words[self._gaps] = np.array(values[: self._count], np.int64)[self._fillers]
        sizes = iter(values[self._count + 1 :])
        outputs = [(tuple(itertools.islice(sizes, len(output.shape))), output.dtype) for output in self.outputs]
        for shape, dtype in set(outputs):
            limits.check_tensor_size(shape, dtype.itemsize)
        contents = {
            position: np.array([next(sizes) for _ in content], outputs[position][1]).reshape(outputs[position][0])
            for position, content in self._known.items()
        }
        return Launch(self, words, words.ctypes.data, values[self._count], outputs, contents)


class Traces:
    """Any number of threads may share it. `lock` is held while a trace is made."""

    def __init__(self, region: Region, new_backend: Callable[[], Backend], lock: AbstractContextManager[Any]) -> None:
        self._region, self._new_backend, self._lock = region, new_backend, lock
        self._traces: deque[Trace] = deque(maxlen=_MAX_TRACES)

    def __iter__(self) -> Iterator[Trace]:
        return iter(tuple(self._traces))

    def __len__(self) -> int:
        return len(self._traces)

    def launch(self, arrays: Sequence[Array], offers: Sequence[Offer | None]) -> Launch | Fallback:
        """`arrays` are the region's inputs, followed by the buffers that `offers` name."""
        if any(math.gcd(*x.strides) % x.itemsize for x in arrays):
            return Fallback("an array's strides are no multiples of its item size")
        kind = (*offers, *((x.dtype, x.ndim) for x in arrays))
        try:
            if launch := self._reuse(kind, arrays):
                return launch
            with self._lock:
                if launch := self._reuse(kind, arrays):  # Another thread may have traced meanwhile.
                    return launch
                self._traces.appendleft(self._trace(kind, arrays, offers))
                return self._traces[0].fill(arrays) or Fallback("the inputs fail their own guards", foreseen=False)
        except LimitError:
            raise
        except UntraceableError as error:
            return Fallback(str(error))
        except Exception as error:  # If the inputs are at fault, the reference kernels will say how.
            return Fallback(f"{type(error).__name__}: {error}", foreseen=False)

    def _reuse(self, kind: Hashable, arrays: Sequence[Array]) -> Launch | None:
        return next(filter(None, (trace.fill(arrays) for trace in self if trace.kind == kind)), None)

    def _trace(self, kind: Hashable, arrays: Sequence[Array], offers: Sequence[Offer | None]) -> Trace:
        backend = self._new_backend()
        tracer = Tracer(backend, arrays)
        with np.errstate(all="ignore"):
            outputs = tracer.trace(self._region, offers)
        return Trace(kind, backend.build(), outputs, tracer.sizes)
