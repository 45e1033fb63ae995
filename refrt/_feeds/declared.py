"""A model's inputs and outputs as it declares them, without compiling it."""

from refrt.model.source import ModelLike
from refrt.session.loading import load_model
from refrt.session.meta import IoMeta, meta_of


def interface(model: ModelLike, signature: str | None = None) -> tuple[list[IoMeta], list[IoMeta]]:
    """The inputs that must be fed, and the outputs, in graph order."""
    loaded = load_model(model, signature)
    graph = loaded.source.build().graph
    inputs = [meta_of(value) for value in graph.inputs if value.const_value is None]
    return inputs, [meta_of(value) for value in graph.outputs if value.name not in loaded.state.values()]
