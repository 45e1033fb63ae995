"""The public functions that save a session's compiled partitions, and load a model that holds such."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from refrt.errors import InvalidInputError
from refrt.model import graphs
from refrt.model.source import ModelLike
from refrt.providers import ep_context as contexts
from refrt.session.builder import load
from refrt.session.ep_context.writer import EpContextDumpConfig
from refrt.session.session import InferenceSession, runner_of, save_ep_context


@dataclass(frozen=True)
class RestoredContext:
    """One EPContext node, and who restored it."""

    node: str
    source: str
    partition_name: str
    provider: str
    main_node: str
    """The node that holds its payload: itself, unless it shares another's."""
    file: Path | None
    """Where that payload is, unless it is embedded."""


@dataclass(frozen=True)
class EpContextPlacement:
    """A session on a compiled model, and its EPContext nodes in the order in which they run."""

    session: InferenceSession
    nodes: tuple[RestoredContext, ...]


def dump_session_ep_context(session: InferenceSession, config: EpContextDumpConfig | None = None) -> Path | None:
    """Write the session's model with one EPContext node for each partition that can be saved, and return its path.

    Nothing is written if `config` is not enabled.
    """
    if not (isinstance(session, InferenceSession) and isinstance(config, EpContextDumpConfig | None)):
        raise InvalidInputError(
            f"it takes a session and an EpContextDumpConfig, not {type(session).__name__} and {type(config).__name__}."
        )
    config = config or EpContextDumpConfig()
    return save_ep_context(session, config) if config.enable else None


def load_ep_context_nodes(model: ModelLike, **options: Any) -> EpContextPlacement:
    """Load a compiled model, with the options of `refrt.load`. Its native code will run: load only what you trust."""
    session = load(model, **{"allow_native_code": True, **options})
    planned = runner_of(session).plans.main
    restored = []
    for step in planned.steps:
        for node in filter(contexts.is_context_node, step.nodes):
            main = contexts.main_node(node, planned.model)
            source, partition = (contexts.text_attribute(node, name) for name in ("source", "partition_name"))
            names = graphs.node_name(node), source, partition, step.provider.name, graphs.node_name(main)
            restored.append(RestoredContext(*names, contexts.payload_file(main, planned.path)))
    return EpContextPlacement(session, tuple(restored))
