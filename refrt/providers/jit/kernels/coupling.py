"""Class probabilities from pairwise ones. It takes the steps of `refrt.ops.ml.svm`, and stops by the same rule."""

from dataclasses import dataclass

from refrt.compiler.ir.views import View
from refrt.ops.ml.svm import COUPLING_ROUNDS, COUPLING_TOLERANCE
from refrt.providers.jit.codegen.builder import Val, Variable
from refrt.providers.jit.commands import CpuCommands
from refrt.providers.jit.kernels.evaluation import apply
from refrt.providers.jit.kernels.frame import Frame, Kernel, divide_work
from refrt.values.dtypes import FLOAT64


class _Doubles:
    def __init__(self, start: Val) -> None:
        self._start = start

    def __getitem__(self, index: Val) -> Val:
        return index.f.load(self._start.at(index, "double"), "double")

    def __setitem__(self, index: Val, value: Val) -> None:
        index.f.store(self._start.at(index, "double"), value)


@dataclass(frozen=True)
class Coupling(Kernel):
    """It minimizes p'Qp on the simplex, one coordinate at a time."""

    tolerance: float = COUPLING_TOLERANCE
    rounds: int = COUPLING_ROUNDS

    def run_task(self, frame: Frame) -> None:
        f = frame.f
        per_task, rows, n = frame.integers(3)
        all_beats, results = frame.pointer(), frame.pointer()
        scratch = frame.pointer().at(frame.thread * frame.integer(), "double")
        q, qp, count = _Doubles(scratch), _Doubles(scratch.at(n * n, "double")), n.convert("sitofp", "double")
        with f.loop(*frame.share(frame.task, per_task, rows)) as row:
            beats, p = _Doubles(all_beats.at(row * n * n, "double")), _Doubles(results.at(row * n, "double"))
            with f.loop(0, n) as i:
                p[i], squares = 1 / count, _zero(n)
                with f.loop(0, n) as j:
                    q[i * n + j] = -beats[i * n + j] * beats[j * n + i]
                    squares.set(squares.get() + beats[j * n + i] * beats[j * n + i])
                q[i * n + i] = squares.get()
            rounds = Variable(f.constant(0))
            with f.forever() as end:
                pqp, worst = _multiply(q, p, qp, n), _zero(n)
                with f.loop(0, n) as i:
                    worst.set(apply("max", "float64", worst.get(), abs(qp[i] - pqp)))
                f.leave(end, ~(worst.get() >= self.tolerance / count) | (rounds.get() >= self.rounds))
                rounds.set(rounds.get() + 1)
                _improve(q, p, qp, n, Variable(pqp))
            with f.when(worst.get().is_nan()), f.loop(0, n) as i:
                p[i] = worst.get()


def _zero(beside: Val) -> Variable:
    return Variable(beside.f.constant(0, "double"))


def _multiply(q: _Doubles, p: _Doubles, qp: _Doubles, n: Val) -> Val:
    """Sets Qp, and gives p'Qp."""
    f, pqp = n.f, _zero(n)
    with f.loop(0, n) as i:
        total = _zero(n)
        with f.loop(0, n) as j:
            total.set(total.get() + q[i * n + j] * p[j])
        qp[i] = total.get()
        pqp.set(pqp.get() + p[i] * total.get())
    return pqp.get()


def _improve(q: _Doubles, p: _Doubles, qp: _Doubles, n: Val, pqp: Variable) -> None:
    """One round. Q is symmetric, so Qp and p'Qp follow each move without a new product."""
    f = n.f
    with f.loop(0, n) as k:
        move = (pqp.get() - qp[k]) / q[k * n + k]
        shrink = 1 / (move + 1)
        pqp.set((pqp.get() + move * (2 * qp[k] + move * q[k * n + k])) * shrink * shrink)
        p[k] += move
        with f.loop(0, n) as i:
            p[i], qp[i] = p[i] * shrink, (qp[i] + move * q[k * n + i]) * shrink


def launch_coupling(commands: CpuCommands, beats: View, results: View) -> None:
    """Both are contiguous."""
    rows, classes = results.shape
    scratch = commands.allocate(FLOAT64, (commands.threads, classes * (classes + 1) + 8))
    tasks, per_task = divide_work(rows, 64 * classes * classes, commands.threads)
    commands.launch(Coupling(), tasks, [per_task, rows, classes, beats, results, scratch, scratch.strides[0]])
