"""Calls a PyTorch module and writes down what it does. This is the only file that imports torch."""

import collections
import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from refrt.errors import InvalidInputError
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt_conformance.compare.scopes import is_torch_itself
from refrt_conformance.compare.trace import ModuleCall, Read, Result, Trace

_READS = frozenset(
    {"__array__", "__bool__", "__contains__", "__float__", "__index__", "__int__"}
    | {"allclose", "equal", "is_nonzero", "item", "numpy", "tolist"}
)
_MAX_ANSWER = 200


class Recorder:
    """A module with its example inputs."""

    def __init__(self, module: Any, args: Any, kwargs: Mapping[str, Any] | None) -> None:
        if not isinstance(module, torch.nn.Module):
            raise InvalidInputError(f"the first argument must be a torch.nn.Module, not {type(module).__name__}.")
        self._module = module
        self._args, self._kwargs = _arguments(module, args, kwargs)
        self._leaves = dict(_leaves(_by_parameter(module, self._args, self._kwargs)))
        self.tensors = {name: _array(x) for name, x in self._leaves.items() if isinstance(x, torch.Tensor)}
        self.inputs = {name: self.tensors.get(name, x) for name, x in self._leaves.items()}
        """The tensors and the numbers among the arguments, in the order of the parameters."""
        self.is_training = any(inner.training for inner in module.modules())
        first: dict[int, str] = {}
        self.paths = {path: first.setdefault(id(m), path) for path, m in module.named_modules(remove_duplicate=False)}
        """For each path of a module, the first that leads to the same one."""

    def __call__(self, changed: Mapping[str, Array]) -> Trace:
        """A call in evaluation mode, with other values for some of the tensors."""
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]), _borrowed(self._module):
            fresh = {id(self._leaves[name]): _tensor(x, self._leaves[name]) for name, x in changed.items()}
            fresh |= {id(x): x.detach().clone() for x in _tensors(self._leaves) if id(x) not in fresh}
            args, kwargs = _replaced((self._args, self._kwargs), fresh)
            watch = _Watch()
            for path, inner in self._module.named_modules():
                inner.training = False
                if path and not isinstance(inner, torch.jit.ScriptModule):  # Those take no hooks.
                    inner.register_forward_pre_hook(functools.partial(watch.enter, path), prepend=True)
                    inner.register_forward_hook(watch.leave, always_call=True)
            return watch.follow(self._module, args, kwargs)


def _arguments(module: Any, args: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple, as `torch.onnx.export` takes it; or a lone argument; or a list or a dict of them, if that is meant."""
    kwargs = dict(kwargs or {})
    signature = _signature(module)
    if isinstance(args, Mapping) and signature is not None and args.keys() <= signature.parameters.keys():
        return (), {**args, **kwargs}
    if isinstance(args, list) and not _binds(signature, (args,), kwargs):
        return tuple(args), kwargs
    return (args if isinstance(args, tuple) else (args,)), kwargs


def _signature(module: Any) -> inspect.Signature | None:
    return None if isinstance(module, torch.jit.ScriptModule) else inspect.signature(module.forward)


def _binds(signature: inspect.Signature | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    try:
        return signature is not None and signature.bind(*args, **kwargs) is not None
    except TypeError:
        return False


def _by_parameter(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    signature = _signature(module)
    if signature is None or not _binds(signature, args, kwargs):
        return {"args": args, **kwargs}
    named: dict[str, Any] = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        named |= value if signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD else {name: value}
    return named


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from vars(value).items()


def _leaves(value: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, torch.Tensor | int | float):
        yield place, value
    for key, item in _items(value):
        yield from _leaves(item, f"{place}.{key}" if place else str(key))


def _tensors(value: Any) -> list[Any]:
    return [x for _, x in _leaves(value) if isinstance(x, torch.Tensor)]


def _replaced(value: Any, tensors: dict[int, Any]) -> Any:
    """A copy, since a module may change what it is given, as it does a cache."""
    return copy.deepcopy(value, dict(tensors))


def _array(tensor: Any) -> Array:
    tensor = tensor.detach().cpu()
    tensor = (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).resolve_conj().resolve_neg()
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        array: Array = tensor.float().numpy()
        return array.astype(dtypes.BFLOAT16) if tensor.dtype == torch.bfloat16 else array
    return np.array(tensor.numpy())


def _tensor(array: Array, like: Any) -> Any:
    wide = array.astype(np.float32) if array.dtype in dtypes.NARROW_FLOATS else array
    return torch.tensor(np.array(wide), dtype=like.dtype, device=like.device)


@contextlib.contextmanager
def _borrowed(module: Any) -> Iterator[None]:
    """Each module works on a copy of its state, all but the parameters, so that its mode and its buffers come back."""

    def copied(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
            return clones.setdefault(id(value), value.detach().clone())
        if type(value) in (dict, collections.OrderedDict):
            return type(value)((key, copied(item)) for key, item in value.items())
        return type(value)(map(copied, value)) if type(value) in (list, set) else value

    clones: dict[int, Any] = {}
    states = {inner: dict(vars(inner)) for inner in module.modules()}
    modes = {inner: inner.training for inner in states}  # A scripted module keeps its own elsewhere.
    try:
        for inner, state in states.items():
            vars(inner).update(copied(state))
        yield
    finally:
        for inner, state in states.items():
            vars(inner).clear()
            vars(inner).update(state)
            inner.training = modes[inner]


class _Watch(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._trace, self._is_busy = Trace(), False
        self._active: list[ModuleCall] = []
        self._counts = collections.Counter[str]()
        self._known = WeakIdKeyDictionary()
        """For each tensor, its latest result and the version that it had then."""
        self._varying: set[Result] = set()
        """The results that depend on an input."""

    def follow(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trace:
        code = getattr(inspect.unwrap(module.forward), "__code__", None)
        whole = ModuleCall("", type(module).__name__, line=code and f"{code.co_filename}:{code.co_firstlineno}")
        self._active.append(whole)
        self._varying.update(self._note(x, "input", []) for x in _tensors((args, kwargs)))
        with torch.compiler.set_stance("force_eager"), self:  # torch.cond would compile the hooks.
            returned = module(*args, **kwargs)
        self.leave(module, args, returned)
        places = [place or "0" for place, x in _leaves(returned) if isinstance(x, torch.Tensor)]
        self._trace.outputs = dict(zip(places, whole.results, strict=True))
        return self._trace

    def enter(self, path: str, module: Any, args: Any) -> None:
        self._counts[path] += 1
        self._active.append(ModuleCall(path, type(module).__name__, self._active[-1], self._counts[path], _line()))

    def leave(self, module: Any, args: Any, returned: Any) -> None:
        with self._unwatched():
            known = [self._known[x][0] if x in self._known else self._note(x, "result", []) for x in _tensors(returned)]
        self._active[-1].results = known
        self._trace.calls.append(self._active.pop())

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        returned = function(*args, **(kwargs or {}))
        operands = [] if self._is_busy else _tensors((args, kwargs))
        if sources := list(dict.fromkeys(source for x in operands for source in self._sources(x))):
            name = getattr(function, "__name__", "operation")
            is_varying = not self._varying.isdisjoint(sources)
            if name in _READS and is_varying:
                answer = repr(returned)[:_MAX_ANSWER]
                self._trace.reads.append(Read(self._active[-1], _line(), answer, len(self._trace.results)))
            written = operands[:1] if name == "__setitem__" else []
            made = [x for x in (*_tensors(returned), *written) if self._is_new(x)]
            # What is written to a view changes its base too.
            changed = [x._base for x in made if x._base is not None and any(x is operand for operand in operands)]
            for x in made + changed:
                result = self._note(x, name, list(dict.fromkeys([*sources, *self._sources(x)])))
                self._varying.update([result] if is_varying else [])
        return returned

    def _sources(self, tensor: Any) -> list[Result]:
        """A view that is older than the latest change of its base depends on that as well."""
        own = self._known.get(tensor)
        base = None if tensor._base is None or not self._is_new(tensor) else self._known.get(tensor._base)
        return [known[0] for known in (own, base) if known is not None]

    def _is_new(self, tensor: Any) -> bool:
        return tensor not in self._known or self._known[tensor][1] != _version(tensor)

    def _note(self, tensor: Any, operation: str, sources: list[Result]) -> Result:
        result = Result(_array(tensor), self._active[-1], operation, sources, _line())
        self._known[tensor] = result, _version(tensor)
        self._trace.results.append(result)
        return result

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False


def _version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _line() -> str | None:
    """The innermost line of the module's code that is running and is not torch's own."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _Watch.follow.__code__:
        if frame.f_code.co_filename != __file__ and not is_torch_itself(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None
