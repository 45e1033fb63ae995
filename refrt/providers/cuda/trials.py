"""Settles each choice on the GPU at hand: the quickest way runs, of those that give the plain kernel's answers.

The unit of trust is one plan for one shape, since a library's kernels differ in what they make of NaN or a masked row.
"""

import contextlib
import functools
import itertools
import json
import warnings
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import cupy
import numpy as np

from refrt import _forks
from refrt._cache import LruCache
from refrt.compiler.ir.views import Buffer, View
from refrt.providers.cuda import device
from refrt.providers.cuda.commands import CUBLAS, CUDNN, Choice, LibraryCall, Way
from refrt.providers.cuda.gpu import Gpu, Ready, gpu_at
from refrt.providers.cuda.libraries import Candidate, Plan
from refrt.providers.cuda.samples import agrees, extent, samples
from refrt.providers.cuda.schedule import Frame, Layout
from refrt.providers.cuda.weights import Weight
from refrt.values.arrays import Array

_MODULES = {CUBLAS: "refrt.providers.cuda.libraries.blas", CUDNN: "refrt.providers.cuda.libraries.dnn"}
_FORMAT = 1
_MOST_VERDICTS = 1024
_MOST_WRONG = 2
"""After so many plans have failed, and none has passed, a way is given up."""
_COMPARED_BYTES = 1 << 18
"""At each end of a result."""
_LONG_ENOUGH = 0.2
"""Milliseconds."""


class Verdict(NamedTuple):
    way: int
    candidate: int = 0
    plan: Plan | None = None


class Finding(NamedTuple):
    """What a trial has learnt of one way, for `tools/gpu_check.py` to show."""

    kind: str
    family: str
    outcome: str


FINDINGS: deque[Finding] = deque(maxlen=4096)


@functools.cache
def _library(name: str) -> tuple[Any, str] | None:
    """Its module and its version."""
    try:
        module = _forks.imported(_MODULES[name])
        return module, module.version()
    except Exception as error:
        remedy = "Install refrt[cuda12] or refrt[cuda13]"
        message = (
            f"{name} cannot be loaded, so its work runs on slower generated kernels: {_first_line(error)}. {remedy}."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:160]


def _call_in(way: Way, frame: Frame) -> tuple[LibraryCall, dict[str, Layout]] | None:
    for command in way.commands:
        if isinstance(command.kernel, LibraryCall):
            return command.kernel, dict(zip(command.kernel.roles, map(frame.layout, command.arguments), strict=True))
    return None


def _candidates(way: Way, frame: Frame) -> tuple[Sequence[Candidate | None], int]:
    """And how many of them are worth building. A way without a library has one, which is None."""
    if (found := _call_in(way, frame)) is None:
        return [None], 1
    if (library := _library(found[0].library)) is None:
        return [], 0
    return library[0].candidates(*found), library[0].MOST_PLANS


class Trials:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.verdicts: LruCache[Hashable, Verdict] = LruCache(_MOST_VERDICTS)
        self._likely: LruCache[Hashable, Verdict] = LruCache(_MOST_VERDICTS)
        """For sizes within a factor of two."""

    def resolved(self, frame: Frame) -> list[Ready]:
        """The launches of a run, whose table is on the device."""
        launches = []
        for command in frame.schedule.commands:
            if isinstance(choice := command.kernel, Choice):
                verdict = self._verdict(choice, frame)
                launches += [self._gpu.ready(inner, verdict.plan) for inner in choice.ways[verdict.way].commands]
            else:
                launches.append(self._gpu.ready(command))
        return launches

    def _verdict(self, choice: Choice, frame: Frame) -> Verdict:
        sizes = tuple(size.bit_length() for view in choice.inputs.values() for size in frame.layout(view).shape)
        kind = tuple(tuple(command.kernel for command in way.commands) for way in choice.ways), sizes
        calls = [found for way in choice.ways if (found := _call_in(way, frame))]
        key = kind, tuple(tuple(layouts.values()) for _, layouts in calls)
        if (verdict := self.verdicts.get(key)) is None:
            versions = [library and library[1] for library in (_library(call.library) for call, _ in calls)]
            with self._gpu.lock:
                verdict = self._settled(choice, frame, repr((_FORMAT, versions, key)), self._likely.get(kind))
            self._likely.put(kind, verdict._replace(plan=None))
        return self.verdicts.put(key, verdict)

    def _settled(self, choice: Choice, frame: Frame, name: str, likely: Verdict | None) -> Verdict:
        with contextlib.suppress(Exception):  # If nothing is remembered, or the library declines it now.
            way, number = json.loads(self._gpu.recalled(name) or "")
            candidate = _candidates(choice.ways[way], frame)[0][number]
            return Verdict(way, number, candidate and candidate())
        if likely is not None and _call_in(choice.ways[likely.way], frame) is None:
            return likely
        try:
            trial = _Trial(self._gpu, choice, frame)
            verdict = (likely and trial.first_right(likely.way)) or trial.quickest()
        except cupy.cuda.memory.OutOfMemoryError:
            FINDINGS.append(Finding(choice.kind, "all", "no memory for a trial"))
            return Verdict(len(choice.ways) - 1)
        FINDINGS.append(Finding(choice.kind, choice.ways[verdict.way].family, "chosen"))
        self._gpu.remember(name, json.dumps(verdict[:2]).encode())
        return verdict


class _Trial:
    """It works in memory of its own, on made-up weights too, so that its verdict holds for any model."""

    def __init__(self, gpu: Gpu, choice: Choice, frame: Frame) -> None:
        self._gpu, self._choice, self._frame = gpu, choice, frame
        self._samples = [
            sample._replace(contents={buffer: device.upload(x.view(np.uint8)) for buffer, x in sample.contents.items()})
            for sample in samples(choice, frame)
        ]
        views: dict[Buffer, list[View]] = defaultdict(list)
        for view in (a for way in choice.ways for command in way.commands for a in command.arguments):
            if isinstance(view, View) and view.buffer is not None and not isinstance(view.buffer, Weight):
                views[view.buffer].append(view)
        inputs = self._samples[0].contents
        self._memory = {b: cupy.zeros(extent(frame, views[b]), np.uint8) for b in views if b not in inputs} | dict(
            inputs
        )
        self._plain = Verdict(len(choice.ways) - 1)
        self._expected = [self._result(self._plain, sample.contents) for sample in self._samples]
        self._right: dict[tuple[int, int], bool] = {self._plain[:2]: True}

    def first_right(self, way: int) -> Verdict | None:
        return next(filter(self._is_right, itertools.islice(self._built(way), _MOST_WRONG)), None)

    def quickest(self) -> Verdict:
        """Of each way, plans are checked until one is right. A later one is checked only if it is to run."""
        times: list[tuple[float, Verdict]] = []
        served: set[str] = set()
        for number, way in enumerate(self._choice.ways):
            for tried, verdict in enumerate(() if way.family in served else self._built(number), 1):
                if way.family in served or self._is_right(verdict):
                    with self._noting(number, "fails"):
                        times.append((milliseconds(self._gpu, self._launches(verdict), self._in({})), verdict))
                        served.add(way.family)
                elif tried == _MOST_WRONG:
                    break
        return next(
            filter(self._is_right, (verdict for _, verdict in sorted(times, key=lambda pair: pair[0]))), self._plain
        )

    def _built(self, way: int) -> Iterator[Verdict]:
        candidates: Sequence[Candidate | None] = ()
        with self._noting(way, "declines"):
            candidates, wanted = _candidates(self._choice.ways[way], self._frame)
        for number, candidate in enumerate(candidates):
            try:
                plan = candidate and candidate()
            except Exception:  # Most of cuDNN's candidates are ones that were ruled out.
                continue
            yield Verdict(way, number, plan)
            if (wanted := wanted - 1) == 0:
                break

    def _is_right(self, verdict: Verdict) -> bool:
        if verdict[:2] not in self._right:
            self._right[verdict[:2]] = False
            with self._noting(verdict.way, "fails"):
                for sample, expected in zip(self._samples, self._expected, strict=True):
                    if not agrees(self._result(verdict, sample.contents), expected, sample.tolerance):
                        self._note(verdict.way, f"differs on {sample.name}")
                        return False
                self._right[verdict[:2]] = True
        return self._right[verdict[:2]]

    def _result(self, verdict: Verdict, contents: Mapping[Buffer, Any]) -> Array:
        """Both ends of the result. What a sample has planted shows at the first."""
        out = self._choice.out
        assert out.buffer is not None
        whole = cupy.zeros(self._memory[out.buffer].size, np.uint8)
        self._gpu.issue(self._launches(verdict), self._in({**contents, out.buffer: whole}))
        memory = whole[self._frame.number(out.offset) * out.dtype.itemsize :]
        ends = [memory[:_COMPARED_BYTES], memory[-_COMPARED_BYTES:]] if memory.size > 2 * _COMPARED_BYTES else [memory]
        return np.concatenate([end.get() for end in ends]).view(out.dtype)

    def _launches(self, verdict: Verdict) -> list[Ready]:
        return [self._gpu.ready(command, verdict.plan) for command in self._choice.ways[verdict.way].commands]

    def _in(self, changes: Mapping[Buffer, Any]) -> Frame:
        return replace(self._frame, elsewhere={buffer: x.data.ptr for buffer, x in {**self._memory, **changes}.items()})

    def _note(self, way: int, outcome: str) -> None:
        FINDINGS.append(Finding(self._choice.kind, self._choice.ways[way].family, outcome))

    @contextlib.contextmanager
    def _noting(self, way: int, outcome: str) -> Iterator[None]:
        try:
            yield
        except cupy.cuda.memory.OutOfMemoryError:
            raise
        except Exception as error:
            self._note(way, f"{outcome}: {_first_line(error)}")


def milliseconds(gpu: Gpu, launches: Sequence[Ready], frame: Frame) -> float:
    """Within a graph, as they will run. That also shows that they can be recorded."""
    stream, start, end = cupy.cuda.get_current_stream(), cupy.cuda.Event(), cupy.cuda.Event()
    gpu.issue(launches, frame)
    for repeats in 1, 16:
        graph, times = gpu.record([*launches] * repeats, frame), []
        for _ in range(3):
            start.record(stream)
            graph.launch(stream=stream)
            end.record(stream)
            end.synchronize()
            times.append(cupy.cuda.get_elapsed_time(start, end))
        if min(times) > _LONG_ENOUGH:
            break
    return float(min(times) / repeats)


@functools.cache
def trials_on(index: int) -> Trials:
    return Trials(gpu_at(index))
