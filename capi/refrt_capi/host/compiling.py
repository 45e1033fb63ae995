"""Has a plugin compile partitions, all those of a graph in one call, and collects the EPContext nodes that it makes."""

import itertools
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import onnx_ir as ir

from refrt import _forks
from refrt.errors import ProviderError, RefrtError, quoted
from refrt.ops.failures import located
from refrt.providers import ep_context
from refrt.providers.protocol import Partition
from refrt_capi.abi import c, handles
from refrt_capi.abi.native import Native
from refrt_capi.api.editor import NewNode
from refrt_capi.api.kernel_calls import KernelContext, NodeComputeContext
from refrt_capi.api.views import FusedNode, Graph, constants_read, values_read
from refrt_capi.host.ep import Ep
from refrt_capi.host.programs import NativeProgram, Prepared

COMPATIBILITY_KEY = "ep_compatibility_info.{}"
CONTEXT_KEYS = ("ep.context_enable", "ep.context_file_path", "ep.context_embed_mode")
_FIRST_FUSED_ID = 1 << 24  # Beyond the ids of a graph's own nodes.
_numbers = itertools.count()

Saved = Mapping[str, Any]


class CompiledProgram(NativeProgram):
    """It can start once `compile_together` has given it its `info`."""

    info: Native
    _state: int

    def __init__(
        self,
        prepared: Prepared,
        partition: Partition,
        drop_constants: bool,
        save: Callable[["CompiledProgram"], Saved | None],
    ) -> None:
        fed = set(partition.inputs)
        fed.update(() if drop_constants else constants_read(partition.nodes))
        inputs = [value for value in values_read(partition.nodes) if value in fed]
        outputs: Sequence[ir.Value] = partition.outputs or [v for v in partition.nodes[-1].outputs if v.name]
        super().__init__(prepared, partition, inputs, outputs)
        number, provider = next(_numbers), self.ep.name
        name = f"{provider}_{prepared.model.fingerprint}_{number}"  # These are the forms of onnxruntime's names.
        self.graph = Graph(prepared.model, partition.context.graph, partition.nodes, inputs, outputs, name)
        self.node = FusedNode(self.graph, provider, f"{provider}_{name}_{number}", _FIRST_FUSED_ID + number)
        self._save = save

    def start(self) -> None:
        info, context = self.info, NodeComputeContext(self.node.name)
        self._state = info.get("CreateState", context)
        if self._state:  # onnxruntime releases no other, so without a state ReleaseState may be NULL.
            info.require("ReleaseState")
            self.prepared.release_later(info, "ReleaseState", self._state, keeping=(context, self.constants))

    def compute(self, context: KernelContext) -> None:
        self.info.call("Compute", self._state, context)

    def save(self) -> Saved | None:
        return self._save(self)


def compile_together(
    prepared: Prepared, programs: Sequence[CompiledProgram]
) -> tuple[list[Native], list[NewNode | None]]:
    """The plugin's `OrtNodeComputeInfo` for each program, and its EPContext node if it made one."""
    ep, count = prepared.ep, len(programs)
    views, nodes = c.addresses(p.graph.handle for p in programs), c.addresses(p.node.handle for p in programs)
    infos, contexts = c.addresses(count), c.addresses(count)
    try:
        ep.native.require("Compile", "ReleaseNodeComputeInfos")
        with ep.lock:
            ep.native.call("Compile", views, nodes, count, infos, contexts)
    except RefrtError as error:
        raise located(error, programs[0].place)  # noqa: B904 (it sets the cause)
    finally:  # What the plugin has made before a failure is the host's too. Until its release it may use the nodes.
        if len(filled := c.addresses(filter(None, infos))):
            fused = [program.node for program in programs]
            prepared.release_later(ep.native, "ReleaseNodeComputeInfos", filled, len(filled), keeping=fused)
        made = [handles.take(number, NewNode, "the caller of OrtEp.Compile") if number else None for number in contexts]
    return [Native("OrtNodeComputeInfo", address) for address in infos], made


class Staging:
    """A private folder in which a plugin writes its context, so that the user's files are replaced only at the end."""

    def __init__(self, file_name: str, embed: bool) -> None:
        self.request = file_name, embed
        self._folder = tempfile.TemporaryDirectory(prefix="refrt-context-")
        settings = "1", str(Path(self._folder.name, file_name)), str(int(embed))
        self.config = dict(zip(CONTEXT_KEYS, settings, strict=True))
        self._saved: weakref.WeakKeyDictionary[CompiledProgram, dict[str, Any]] = weakref.WeakKeyDictionary()
        self.seen: weakref.WeakSet[CompiledProgram] = weakref.WeakSet()

    def add(self, ep: Ep, programs: Sequence[CompiledProgram], nodes: Sequence[NewNode | None]) -> None:
        self.seen.update(programs)
        for program, node in zip(programs, nodes, strict=True):
            if node is None:
                continue
            if node.operator != f"{ep_context.DOMAIN}::{ep_context.OPERATOR}":
                raise ProviderError(f"the plugin made a {quoted(node.operator)} node, where an EPContext node belongs.")
            saved = {"source": ep.name} | {name: attribute.value for name, attribute in node.by_name.items()}
            saved |= {
                ep_context.INPUTS: node.input_names,
                ep_context.OUTPUTS: node.output_names,
            }
            saved[ep_context.NAME] = node.name
            if information := ep.native.text("GetCompiledModelCompatibilityInfo", program.graph):
                saved[ep_context.METADATA] = {COMPATIBILITY_KEY.format(ep.name): information}
            self._saved[program] = saved

    def saved(self, program: CompiledProgram) -> Saved | None:
        if program not in self._saved:
            return None
        saved = self._saved[program] | {ep_context.FILES: self._files}
        location = str(saved.get(ep_context.PAYLOAD, ""))
        if saved.get("embed_mode") == 0 and location:
            if PurePath(location).is_relative_to(self._folder.name):
                location = saved[ep_context.PAYLOAD] = PurePath(location).relative_to(self._folder.name).as_posix()
            if PurePath(location).as_posix() not in self._files:
                raise ProviderError(f"the plugin's context names the file {quoted(location)}, which it did not write.")
        return saved

    @_forks.cached_property
    def _files(self) -> dict[str, bytes]:
        folder = Path(self._folder.name)
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    def close(self) -> None:
        self._folder.cleanup()
