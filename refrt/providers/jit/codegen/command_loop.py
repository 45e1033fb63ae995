"""The native loop that runs a list of commands, and the native workers that share their tasks.

A command is int64 words: a kernel's address, its number of tasks, the number of its arguments, and those arguments.
A kernel is `i32 kernel(ptr arguments, ptr bases, i64 task, i64 thread)`; a result other than zero ends the run.

Each thread has a queue: one word, with the end of its share of the tasks above the next one to take. Threads that
finish theirs take from the others', so a worker that is asleep or descheduled delays nobody.
"""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from refrt.errors import ProviderError
from refrt.providers.context import ParallelFor
from refrt.providers.jit.codegen import compiler
from refrt.providers.jit.codegen.builder import Function, Operand, Val, Variable
from refrt.providers.jit.codegen.target import Target
from refrt.values.arrays import Array

COMMAND_HEAD = 3

# Byte offsets in a pool. What different threads write lies on different cache lines.
_THREADS, _STARTED, _BUSY, _SLEEPERS, _EPOCH, _COMMAND, _BASES, _DONE, _STATUS = 0, 8, 128, 256, 384, 392, 400, 512, 520
_MUTEX, _CONDITION, _QUEUES, _QUEUE = 640, 768, 896, 128
_CALL, _RESULT, _ENDED = 16, 56, 408  # Only for guests. The call is the loop's address and its first four arguments.
_SPINS, _SPINS_A_YIELD = 8192, 256  # A worker waits about a quarter of a millisecond before it sleeps.

# The loop reads the addresses of arrays from a Python tuple itself, which is ten times quicker than asking NumPy.
_TUPLE_LENGTH, _TUPLE_ITEMS, _ARRAY_DATA = object.__basicsize__, tuple.__basicsize__, object.__basicsize__


def _read(pool: Val, offset: Operand) -> Val:
    return pool.f.value("i64", 0, f"load atomic i64, {pool.at(offset)} seq_cst, align 8")


def _write(pool: Val, offset: Operand, value: Operand) -> None:
    pool.f.line(f"store atomic {pool.f.lift(value, 'i64')}, {pool.at(offset)} release, align 8")


def _update(pool: Val, offset: Operand, operation: str, value: Operand) -> Val:
    """Change a word atomically, and give what it held."""
    return pool.f.value("i64", 0, f"atomicrmw {operation} {pool.at(offset)}, {pool.f.lift(value, 'i64')} seq_cst")


def _relax(f: Function, spins: Val) -> None:
    if f.target.is_x86:
        f.call("llvm.x86.sse2.pause", "void", 0)
    else:
        f.call("llvm.aarch64.hint", "void", 0, f.constant(1, "i32"))
    with f.when((spins % _SPINS_A_YIELD).equals(_SPINS_A_YIELD - 1)):
        f.call("sched_yield", "i32", 0)


@contextlib.contextmanager
def _locked(pool: Val) -> Iterator[None]:
    pool.f.call("pthread_mutex_lock", "i32", 0, pool.at(_MUTEX))
    yield
    pool.f.call("pthread_mutex_unlock", "i32", 0, pool.at(_MUTEX))


def _run_task(command: Val, bases: Val, task: Val, thread: Val) -> Val:
    f = command.f
    status = f.call(f.load(command, "ptr"), "i32", 0, command.at(COMMAND_HEAD, "i64"), bases, task, thread)
    return status.convert("zext", "i64")


def _take_tasks(pool: Val, thread: Val) -> None:
    """Empty this thread's queue, then the others'. The command is read only once one of its tasks is held."""
    f = pool.f
    threads, finished = _read(pool, _THREADS), Variable(f.constant(0))
    with f.loop(0, threads) as turn, f.forever() as emptied:
        queue = (thread + turn) % threads * _QUEUE + _QUEUES
        seen = _read(pool, queue)
        f.leave(emptied, (seen & 0xFFFFFFFF) >= (seen >> 32))
        taken = _update(pool, queue, "add", 1)
        f.leave(emptied, (taken & 0xFFFFFFFF) >= (taken >> 32))
        command, bases = (_read(pool, offset).convert("inttoptr", "ptr") for offset in (_COMMAND, _BASES))
        status = _run_task(command, bases, taken & 0xFFFFFFFF, thread)
        with f.when(status > 0):
            _update(pool, _STATUS, "or", status)
        finished.set(finished.get() + 1)
    with f.when(finished.get() > 0):
        _update(pool, _DONE, "add", finished.get())


def _share(pool: Val, command: Val, bases: Val, tasks: Val) -> Val:
    f = pool.f
    threads = _read(pool, _THREADS)
    for offset, pointer in ((_COMMAND, command), (_BASES, bases)):
        _write(pool, offset, pointer.convert("ptrtoint", "i64"))
    _write(pool, _DONE, 0)
    _write(pool, _STATUS, 0)
    with f.loop(0, threads) as thread:
        first, end = ((tasks * edge + threads - 1) // threads for edge in (thread, thread + 1))
        _write(pool, thread * _QUEUE + _QUEUES, end << 32 | first)
    _update(pool, _EPOCH, "add", 1)
    with f.when(_read(pool, _SLEEPERS) > 0), _locked(pool):
        f.call("pthread_cond_broadcast", "i32", 0, pool.at(_CONDITION))
    _take_tasks(pool, f.constant(0))
    spins = Variable(f.constant(0))
    with f.forever() as done:
        f.leave(done, _read(pool, _DONE) >= tasks)
        _relax(f, spins.get())
        spins.set(spins.get() + 1)
    return _read(pool, _STATUS)


@dataclass(frozen=True)
class CommandLoop(compiler.Routine):
    """`status = loop(commands, count, tuple of arrays, stop, pool)`. Base 0 is null, and the arrays' data follow it.

    `stop` points to a word that is read after each command. Unless it is zero, it becomes the status.
    """

    layout: tuple[int, ...] = (_TUPLE_LENGTH, _TUPLE_ITEMS, _ARRAY_DATA)
    """It differs between Pythons, which may share a disk cache."""

    returns, parameters = "i64", ("ptr", "i64", "ptr", "ptr", "ptr")

    def emit(self, f: Function) -> None:
        first, count, arrays, stop, pool = f.parameters
        length_at, items_at, data_at = self.layout
        length = f.load(arrays.at(length_at), "i64")
        bases = f.value("ptr", 0, f"alloca i64, {length + 1}")
        f.store(bases, f.constant(0))
        with f.loop(0, length) as index:
            array = f.load(arrays.at(items_at).at(index, "ptr"), "ptr")
            f.store(bases.at(index + 1, "ptr"), f.load(array.at(data_at), "ptr"))
        cursor, status = Variable(first), Variable(f.constant(0))
        has_pool = _update(pool, _BUSY, "xchg", 1).equals(0)  # Otherwise another run has it, and this one works alone.
        shares = has_pool & (_read(pool, _THREADS) > 1)
        with f.loop(0, count), f.when(status.get().equals(0)):
            command = cursor.get()
            tasks = f.load(command.at(1, "i64"), "i64")
            cursor.set(command.at(f.load(command.at(2, "i64"), "i64") + COMMAND_HEAD, "i64"))
            with f.when(shares & (tasks > 1)):
                status.set(_share(pool, command, bases, tasks))
            with f.when(~shares | (tasks <= 1)), f.loop(0, tasks) as task:
                status.set(status.get() | _run_task(command, bases, task, f.constant(0)))
            status.set(status.get() | _read(stop, 0))
        with f.when(has_pool):
            _write(pool, _BUSY, 0)
        f.finish(status.get())


@dataclass(frozen=True)
class Worker(compiler.Routine):
    """A thread's whole life."""

    returns, parameters = "ptr", ("ptr",)

    def emit(self, f: Function) -> None:
        (pool,) = f.parameters
        thread = _update(pool, _STARTED, "add", 1) + 1
        with f.forever():
            epoch = _read(pool, _EPOCH)
            _take_tasks(pool, thread)
            spins = Variable(f.constant(0))
            with f.forever() as called:
                f.leave(called, ~_read(pool, _EPOCH).equals(epoch))
                _relax(f, spins.get())
                spins.set(spins.get() + 1)
                with f.when(spins.get() >= _SPINS), _locked(pool):
                    _update(pool, _SLEEPERS, "add", 1)
                    with f.when(_read(pool, _EPOCH).equals(epoch)):
                        f.call("pthread_cond_wait", "i32", 0, pool.at(_CONDITION), pool.at(_MUTEX))
                    _update(pool, _SLEEPERS, "sub", 1)


@dataclass(frozen=True)
class Guest(compiler.Routine):
    """One run on another runtime's thread. The first to come runs the loop, and the others help until it ends.

    Nobody waits for a thread to come, so it does not matter how many that runtime really has.
    """

    returns, parameters = "void", ("ptr", "i64")

    def emit(self, f: Function) -> None:
        pool, _ = f.parameters
        thread = _update(pool, _STARTED, "add", 1)
        with f.when(thread.equals(0)):
            kinds = "ptr", *CommandLoop.parameters[:-1]
            loop, *arguments = (f.load(pool.at(_CALL + 8 * number), kind) for number, kind in enumerate(kinds))
            _write(pool, _RESULT, f.call(loop, "i64", 0, *arguments, pool))
            _write(pool, _ENDED, 1)
            _update(pool, _EPOCH, "add", 1)
        with f.forever() as ended:
            epoch = _read(pool, _EPOCH)
            f.leave(ended, _read(pool, _ENDED) > 0)
            _take_tasks(pool, thread)
            spins = Variable(f.constant(0))
            with f.forever() as called:
                f.leave(called, ~_read(pool, _EPOCH).equals(epoch))
                _relax(f, spins.get())
                spins.set(spins.get() + 1)
        f.finish()


def run_as_guest(parallel_for: ParallelFor, guest: int, threads: int, call: Sequence[int]) -> int:
    """The status of the loop's `call`, which runs with a pool of its own on at most `threads` lent threads."""
    words = np.zeros((_QUEUES + _QUEUE * threads) // 8, np.uint64)
    words[_THREADS // 8], words[_CALL // 8 : _RESULT // 8] = threads, call
    parallel_for(guest, threads, address_of(words))
    return int(words[_RESULT // 8])


def start_pool(target: Target, threads: int) -> int:
    """The address of a new pool, whose workers live as long as the process. The caller's thread counts as one."""
    libc = ctypes.CDLL(None)
    libc.calloc.restype = ctypes.c_void_p
    pool: int = (libc.calloc(_QUEUES + _QUEUE * (threads + 1), 1) + _QUEUE - 1) // _QUEUE * _QUEUE
    ctypes.c_int64.from_address(pool + _THREADS).value = threads
    libc.pthread_mutex_init(ctypes.c_void_p(pool + _MUTEX), None)
    libc.pthread_cond_init(ctypes.c_void_p(pool + _CONDITION), None)
    for _ in range(threads - 1):  # If a thread cannot be made, the others take its tasks.
        worker = ctypes.c_void_p(compiler.link(Worker(), target)[1])
        libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, worker, ctypes.c_void_p(pool))
    return pool


def address_of(array: Array) -> int:
    return ctypes.c_size_t.from_address(id(array) + _ARRAY_DATA).value


def check_object_layout() -> None:
    array = np.zeros(1)
    holder = (array,)
    expected = {id(holder) + _TUPLE_LENGTH: 1, id(holder) + _TUPLE_ITEMS: id(array)}
    expected[id(array) + _ARRAY_DATA] = array.ctypes.data
    if any(ctypes.c_size_t.from_address(address).value != word for address, word in expected.items()):
        raise ProviderError('the JIT does not know how this Python lays out objects.\nUse providers=["reference"].')
