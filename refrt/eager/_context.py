"""Dispatches one operator to its kernel, through a cache."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import numpy as np

from refrt import _forks
from refrt._cache import CacheStats
from refrt.eager._bodies import Bodies, CallersError, RecountError, is_body
from refrt.eager._cache import LITERAL, KernelCache, KernelCacheKey, frozen_attributes
from refrt.eager._devices import DeviceKernel, Mover, TransferStats, common_memory, place
from refrt.eager._domains import DomainRegistry, checked_domain, checked_opset
from refrt.eager._inference import infer_outputs
from refrt.eager._literals import fitted, is_literal, literal_dtypes
from refrt.eager._operands import explained, host_arrays, to_attributes, to_operands, to_result
from refrt.eager._output_counts import output_count, split_count
from refrt.eager._scopes import MEMORY, OPSETS, scoped
from refrt.eager._specs import TensorSpec
from refrt.errors import InvalidInputError, RefrtError, printable, quoted
from refrt.ops.kernel import Kernel, check_presence
from refrt.ops.registry import GLOBAL, LATEST_OPSETS, OperatorRegistry, is_builtin, versions_of
from refrt.ops.signature import Signature, resolve
from refrt.values.device import CPU, HOST, Memory
from refrt.values.dtypes import DType
from refrt.values.tensor import Tensor

_new_key = tuple.__new__  # A named tuple's own constructor is written in Python, and takes twice as long.


class _Prepared(NamedTuple):
    kernel: Kernel
    on_device: DeviceKernel | None
    literals: Sequence[tuple[int, DType]] | None
    """The position and element type of each literal that the key marks; None if one of them is no tensor here."""
    builtin: bool
    """Whether nobody can define the operator anew."""


class EagerContext:
    """Runs single operators. One context serves any number of threads.

    Args:
        operators: Where to look for operators before the global registry.
        strict: Refuse to move a tensor between host and device, or to run an operator on the CPU in a device's stead.
        cache_size: How many prepared kernels to keep.
    """

    def __init__(self, *, operators: OperatorRegistry = GLOBAL, strict: bool = False, cache_size: int = 4096) -> None:
        if not isinstance(operators, OperatorRegistry):
            raise InvalidInputError(f"operators takes a refrt.OperatorRegistry, not a {type(operators).__name__}.")
        if not isinstance(strict, bool | np.bool_):
            raise InvalidInputError(f"strict is True or False, not {quoted(strict)}.")
        self.domains = DomainRegistry(operators)
        self.cache = KernelCache(cache_size)
        self._operators = operators
        self._mover = Mover(strict)

    @property
    def strict(self) -> bool:
        """Whether it refuses to move tensors between host and device by itself."""
        return self._mover.strict

    @property
    def cache_stats(self) -> CacheStats:
        """The entries, hits, misses and evictions of its cache of prepared kernels."""
        return self.cache.stats

    @property
    def transfers(self) -> TransferStats:
        """What it has moved between host and device without being asked to."""
        return self._mover.stats

    @contextlib.contextmanager
    def activate(self) -> Iterator[Self]:
        """Within the block, `eager.ops` and Python's operators use this context and not the global one."""
        with scoped(_ACTIVE, self):
            yield self

    def resolve_opset(self, domain: str = "", opset: int | None = None) -> int:
        """The call's opset, else that of the enclosing block, else the domain's default, else the latest."""
        domain = checked_domain(domain)
        return self._chosen_opset(domain, opset) or (self.domains[domain].latest_opset if domain in self.domains else 1)

    def _chosen_opset(self, domain: str, opset: int | None) -> int | None:
        """None for a custom domain whose opset nobody has set."""
        if opset is not None:
            return checked_opset(opset, domain)
        return OPSETS.get().get(domain) or self.domains.default_opset(domain) or LATEST_OPSETS.get(domain)

    def _newest_version(self, op: str, domain: str) -> int:
        """A custom operator's, which is quicker to find than its domain's latest opset."""
        return max([found.since for found in versions_of(domain, op, self._operators)], default=1)

    def signature(self, op: str, *, domain: str = "", opset: int | None = None) -> Signature:
        """What the operator takes and gives at that opset. Print it."""
        _check_call(op, (), None, None)
        domain = checked_domain(domain)
        opset = self._chosen_opset(domain, opset) or self._newest_version(op, domain)
        return resolve(domain, op, opset, self._operators)[1]

    def dispatch(
        self,
        op: str,
        inputs: Sequence[Any] = (),
        attributes: Mapping[str, Any] | None = None,
        *,
        domain: str = "",
        opset: int | None = None,
        outputs: int | None = None,
    ) -> Any:
        """Run one operator, for its output or a tuple of them.

        Args:
            inputs: Tensors, arrays or Python's numbers; lists of tensors for sequences; None for an omitted input.
            attributes: By their names in the spec. A subgraph is a Python function.
            outputs: How many outputs to compute. By default, those that the operator always gives.
        """
        _check_call(op, inputs, attributes, outputs)
        if domain != "":
            domain = checked_domain(domain)
        opset = self._chosen_opset(domain, opset) or self._newest_version(op, domain)
        attributes = attributes or {}
        frozen = frozen_attributes(attributes) if attributes else ()
        has_bodies = attributes and any(map(is_body, attributes.values()))
        if not has_bodies and MEMORY.get() is HOST and (found := host_arrays(inputs)):
            arrays, described = found
            count = split_count(arrays, attributes) if op == "Split" and outputs is None else outputs
            key = _new_key(KernelCacheKey, (op, domain, opset, frozen, described, count, CPU))
            prepared = self._prepared(key, arrays, attributes, HOST)
            if prepared.literals is not None:
                return self._run_on_host(prepared.kernel, prepared.literals, arrays)
        key = KernelCacheKey(op, domain, opset, frozen, (), outputs, CPU)
        return self._dispatch_any(key, inputs, attributes)

    def infer(
        self,
        op: str,
        inputs: Sequence[Any] = (),
        attributes: Mapping[str, Any] | None = None,
        *,
        domain: str = "",
        opset: int | None = None,
        outputs: int | None = None,
    ) -> Any:
        """The `TensorSpec` of what `dispatch` would give, or a tuple of them. An input may be a `TensorSpec` too."""
        _check_call(op, inputs, attributes, outputs)
        domain = checked_domain(domain)
        opset = self._chosen_opset(domain, opset) or self._newest_version(op, domain)
        signature = resolve(domain, op, opset, self._operators)[1]
        try:
            operands, given = to_operands(signature, inputs), to_attributes(signature, attributes or {})
            count = output_count(signature, operands, given, outputs)
            kernel = Kernel(domain, op, opset, given, count, operators=self._operators)
            specs = infer_outputs(kernel, opset, given, operands)
        except Exception as error:
            raise explained(error, signature, inputs)  # noqa: B904 (it sets the cause)
        return _one_or_tuple(specs)

    def _dispatch_any(self, key: KernelCacheKey, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        """The way of all calls but those on plain host arrays."""
        signature = resolve(key.domain, key.operator, key.opset, self._operators)[1]
        try:
            operands = to_operands(signature, inputs)
            if any(isinstance(x, TensorSpec) for x in operands):
                raise InvalidInputError("a TensorSpec has no content to compute with.\nPass it to infer().")
            memory, count = common_memory(operands), key.output_count
            if count is None and key.operator == "Split":
                count = split_count(operands, attributes)
        except RefrtError as error:
            raise explained(error, signature, inputs)  # noqa: B904
        key = key._replace(inputs=tuple(map(_described, operands)), output_count=count, device=memory.device)
        literal = [is_literal(x) for x in inputs]
        if any(map(is_body, attributes.values())):
            return self._run_with_bodies(key, signature, operands, literal, attributes)
        prepared = self._prepared(key, operands, attributes, memory)
        try:
            results = self._run(prepared, operands, literal)
        except Exception as error:
            raise explained(error, signature, operands)  # noqa: B904
        if MEMORY.get() is not HOST and all(x is None or is_literal(x) for x in inputs):
            results = [_placed(y, MEMORY.get()) for y in results]
        return _one_or_tuple(results)

    @staticmethod
    @np.errstate(all="ignore")
    def _run_on_host(kernel: Kernel, literals: Sequence[tuple[int, DType]], arrays: list[Any]) -> Any:
        try:
            for position, dtype in literals:
                arrays[position] = fitted(arrays[position], dtype)
            results = kernel(*arrays)
        except Exception as error:
            raise explained(error, kernel.signature, arrays)  # noqa: B904
        return to_result(results[0]) if len(results) == 1 else tuple(map(to_result, results))

    @np.errstate(all="ignore")
    def _run(self, prepared: _Prepared, operands: Sequence[Any], literal: Sequence[bool], **bodies: Any) -> list[Any]:
        if (device_kernel := prepared.on_device) is None:
            values = [x.data if isinstance(x, Tensor) else x for x in operands]
            return [to_result(y) for y in prepared.kernel(*values, **bodies)]
        results = self._mover.run(device_kernel, operands, literal, **bodies)
        return [to_result(y, device_kernel.memory) for y in results]

    def _run_with_bodies(
        self,
        key: KernelCacheKey,
        signature: Signature,
        operands: Sequence[Any],
        literal: Sequence[bool],
        attributes: Mapping[str, Any],
    ) -> Any:
        """Such kernels are not cached: they would keep the functions alive, and all that those refer to."""
        extra = int(key.operator == "Loop")  # The condition is a result of the body, but no output.
        guess = output_count(signature, operands, attributes, key.output_count)
        functions = {name: value for name, value in attributes.items() if is_body(value)}
        settled = key.output_count is not None or len(signature.output_counts) == 1
        bodies = Bodies(functions, guess + extra, settled)
        while True:
            counted = key._replace(output_count=max(bodies.result_count - extra, 1))
            prepared = self._prepare(counted, operands, attributes, common_memory(operands))
            try:
                results = self._run(prepared, operands, literal, **bodies.subgraphs)
            except RecountError:
                continue
            except CallersError as carrier:
                failure = carrier.error
            except Exception as error:
                failure = explained(error, signature, operands)
            else:
                return _one_or_tuple(results)
            raise failure  # Outside the handlers, so that a caller's error is not chained to ours.

    def _prepared(
        self, key: KernelCacheKey, inputs: Sequence[Any], attributes: Mapping[str, Any], memory: Memory
    ) -> _Prepared:
        prepared: _Prepared | None = self.cache.get(key)
        if prepared is not None:
            if prepared.builtin:
                return prepared
            if prepared.kernel.operator is resolve(key.domain, key.operator, key.opset, self._operators)[0]:
                return prepared
            self.cache.discard(key)  # The operator was defined anew, as when a notebook's cell is run again.
        made: _Prepared = self.cache.put(key, self._prepare(key, inputs, attributes, memory))
        return made

    def _prepare(
        self, key: KernelCacheKey, inputs: Sequence[Any], attributes: Mapping[str, Any], memory: Memory
    ) -> _Prepared:
        operator, signature = resolve(key.domain, key.operator, key.opset, self._operators)
        try:
            given = to_attributes(signature, attributes)
            check_presence(signature, [x is not None for x in inputs])
            count = output_count(signature, inputs, given, key.output_count)
            kernel = Kernel(key.domain, key.operator, key.opset, given, count, operators=self._operators)
        except Exception as error:
            raise explained(error, signature, inputs)  # noqa: B904
        has_bodies = any(map(is_body, given.values()))
        on_device = None if memory is HOST else DeviceKernel(kernel, memory, inputs, has_bodies)
        builtin = is_builtin(operator) and self._operators is GLOBAL
        return _Prepared(kernel, on_device, _marked_literals(signature, key, inputs), builtin)


def _check_call(op: object, inputs: object, attributes: object, outputs: object) -> None:
    if type(op) is not str:
        raise InvalidInputError(f'an operator is named by a string such as "Add", not by a {type(op).__name__}.')
    if type(inputs) is not list and type(inputs) is not tuple:
        raise InvalidInputError(
            f"the inputs of {quoted(op)} must be a list, not a {type(inputs).__name__}.\nWrite [x]."
        )
    if not (attributes is None or type(attributes) is dict or isinstance(attributes, Mapping)):
        raise InvalidInputError(f"attributes must be a dict from names to values, not a {type(attributes).__name__}.")
    if not (outputs is None or (type(outputs) is int and outputs > 0)):
        raise InvalidInputError(f"outputs is a number from 1 on, not {printable(repr(outputs))}.")


def _marked_literals(
    signature: Signature, key: KernelCacheKey, inputs: Sequence[Any]
) -> list[tuple[int, DType]] | None:
    literals = [at for at, entry in enumerate(key.inputs) if isinstance(entry, tuple) and entry[2:] == (LITERAL,)]
    try:
        return literal_dtypes(signature, [getattr(x, "dtype", None) for x in inputs], literals)
    except InvalidInputError:  # Such a list stands for a sequence.
        return None


def _described(x: Any) -> Hashable:
    if isinstance(x, Tensor):
        return x.dtype, x.shape
    return None if x is None else (type(x).__name__, getattr(x, "dtype", None))


def _one_or_tuple(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _placed(y: Any, memory: Memory) -> Any:
    """A result that was made from no tensor is a new tensor, and goes where those go if its type can."""
    if isinstance(y, Tensor):
        with contextlib.suppress(InvalidInputError):
            return place(y.data, y.memory, memory)
    return y


_ACTIVE: ContextVar[EagerContext | None] = ContextVar("refrt.eager.context", default=None)
_global: EagerContext | None = None
_global_lock = _forks.lock()


def global_context() -> EagerContext:
    """The context that all threads share. It is made on first use."""
    global _global
    with _global_lock:
        if _global is None:
            _global = EagerContext()
        return _global


def current_context() -> EagerContext:
    return _ACTIVE.get() or _global or global_context()


def dispatch(op: str, inputs: Sequence[Any] = (), attributes: Mapping[str, Any] | None = None, **options: Any) -> Any:
    """`EagerContext.dispatch` on the active context."""
    return current_context().dispatch(op, inputs, attributes, **options)


def infer(op: str, inputs: Sequence[Any] = (), attributes: Mapping[str, Any] | None = None, **options: Any) -> Any:
    """`EagerContext.infer` on the active context."""
    return current_context().infer(op, inputs, attributes, **options)


def resolve_opset(domain: str = "", opset: int | None = None) -> int:
    """`EagerContext.resolve_opset` on the active context."""
    return current_context().resolve_opset(domain, opset)
