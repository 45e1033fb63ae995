"""Lists what the CUDA provider would launch for a model. It needs neither a GPU nor CuPy.

Without a model, it takes the networks that gpu_check.py times. Exit 1 means that one has a host step, or a copy that
only changes layout other than at its inputs and outputs.
"""

import argparse
import sys
from collections import Counter
from typing import NamedTuple

import numpy as np
from gpu_models import NETWORKS, Network, bound

import refrt
from refrt.compiler.region import Region
from refrt.compiler.traces import Fallback
from refrt.model import graphs
from refrt.providers.cuda import planning
from refrt.providers.cuda.commands import Choice
from refrt.providers.cuda.kernels.writer import Kernel
from refrt.providers.cuda.regions import CompiledRegion, Compiler
from refrt.providers.protocol import Program, Provider
from refrt.providers.registry import register_provider
from refrt.values.memory import corner


class Line(NamedTuple):
    what: str
    operator: str
    is_flaw: bool = False


class Listing(Provider):
    """Claims and compiles as the CUDA provider does. A run lists its launches, and computes only what others read."""

    name, needs_shapes = "launches", True

    def __init__(self, settings):
        self.semantics, self.compiler = settings.semantics, Compiler(settings, False, lambda x: x.ctypes.data)
        self.lines, self.schedules = [], []

    def claim(self, nodes, context):
        return planning.claim(nodes, self.semantics)

    def compile(self, partition):
        return _Lister(self, partition)


class _Lister(Program):
    def __init__(self, provider, partition):
        self._provider, self._partition = provider, partition

    def run(self, inputs, context, out=None):
        partition, provider = self._partition, self._provider
        values = dict(zip(partition.inputs, inputs, strict=True))
        offered = dict(zip(partition.outputs, out or (), strict=False))
        for stage in planning.stages(partition, provider.semantics):
            if isinstance(stage, Region):
                region, results = stage, self._list(stage, values, offered)
            else:
                role, computed = planning.role_of(stage), [v for v in stage.inputs if v in values]
                where = "host" if role.on_host else "CuPy"
                provider.lines.append(Line(f"{where}: {role.alone}", graphs.operator_name(stage), role.on_host))
                region, results = Region([(stage, provider.semantics.kernel(stage))], computed, stage.outputs), None
            results = results or region.interpret([values[value] for value in region.inputs], None)
            values.update(zip(region.outputs, results, strict=True))
        return [values[value] for value in partition.outputs]

    def _list(self, region, values, offered):
        """Gives arrays in the shapes of the results, unless their content is needed."""
        is_whole = tuple(region.inputs) == self._partition.inputs
        out = [offered.get(value) if is_whole else None for value in region.outputs]
        inputs = [np.require(values[value], requirements="A") for value in region.inputs]
        launch, arrays = CompiledRegion(region, self._provider.compiler).prepare(inputs, out)
        if isinstance(launch, Fallback):
            self._provider.lines.append(Line(f"host: {launch.reason}", f"{len(region.nodes)} nodes", True))
            return None
        self._provider.schedules.append(launch.trace.code)
        self._provider.lines += [line for command in launch.trace.code.commands for line in _lines(command)]
        inside = {node for node, _ in region.nodes}
        if not all(inside.issuperset(value.consumers()) for value in region.outputs):
            return None
        pairs = zip(launch.trace.outputs, launch.outputs, strict=True)
        return [corner(arrays[o.offer.position], shape) if o.offer else np.zeros(shape, t) for o, (shape, t) in pairs]


def _lines(command):
    """Of a choice, the first way, which is the one with the fewest launches if its library passes the trial."""
    code, operator = command.kernel, command.label[1]
    if isinstance(code, Choice):
        return [line for inner in code.ways[0].commands for line in _lines(inner)]
    if not isinstance(code, Kernel):
        epilogue = [
            *(role for role in ("bias", "residual") if role in code.roles),
            *["ReLU"] * bool(dict(code.options).get("relu")),
        ]
        return [Line(" + ".join([f"{code.library} {code.kind}", *epilogue]), operator)]
    arguments, moves_inside = iter(command.arguments), False
    for part in code.parts:
        views = [a for a in (next(arguments) for _ in range(1 + part.parameters)) if hasattr(a, "buffer")]
        moves_inside |= part.kind.startswith("copy") and len(views) == 2 and all(map(_fills_arena_buffer, views))
    return [Line(" | ".join(part.kind for part in code.parts), operator, moves_inside)]


def _fills_arena_buffer(view):
    """A copy to a part of a buffer joins tensors, and one from a repeated element fills."""
    return (
        view.buffer.external is None
        and view.buffer.array is None
        and np.prod(view.shape) * view.dtype.itemsize == view.buffer.size
    )


def listing_of(network):
    """The provider, after one run."""
    made = []
    register_provider(Listing.name, lambda argument, settings: made.append(Listing(settings)) or made[-1])
    try:
        session = refrt.load(network.model, providers=[Listing.name])
    finally:
        register_provider(Listing.name, None)
    bindings, feeds = bound(session, network)
    session.run(feeds, bindings=bindings)
    declined = [placement for placement in session.placements if placement.provider != Listing.name]
    made[-1].lines += [Line(f"host: {p.declines[0].reason}", p.operator, True) for p in declined]
    return made[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="an ONNX file")
    parser.add_argument("feeds", nargs="?", help="a .npz file with its inputs")
    parser.add_argument("--each", action="store_true", help="list the launches in order, instead of counting them")
    arguments = parser.parse_args()
    if arguments.model and not arguments.feeds:
        parser.error("a model needs its feeds")
    own = {arguments.model: lambda: Network(arguments.model, dict(np.load(arguments.feeds)))}
    flawed = False
    for name, make in (own if arguments.model else NETWORKS).items():
        lines = listing_of(make()).lines
        flawed |= any(line.is_flaw for line in lines)
        print(f"{name}: {len(lines)} launches")
        for line, count in [(line, 1) for line in lines] if arguments.each else Counter(lines).items():
            print(f"  {count:4}  {line.operator:36} {line.what}{'   <- avoidable' * line.is_flaw}")
    return int(flawed)


if __name__ == "__main__":
    sys.exit(main())
