"""Completes a model with the weights that its session's options supply."""

from pathlib import Path

import onnx_ir as ir

from refrt.compat._errors import InvalidArgument, as_translated, failure, refusal
from refrt.compat._loading import open_source
from refrt.compat._options import SessionOptions, entries_of, weights_of
from refrt.errors import listed
from refrt.model import graphs
from refrt.model.storage import ExternalData

FOLDER = "session.model_external_initializers_file_folder_path"


def completed(model: str | bytes, options: SessionOptions) -> str | bytes | ir.Model:
    """The model as it is, if the options supply nothing. As in onnxruntime, only a model in memory uses the folder."""
    weights, folder = weights_of(options), entries_of(options).get(FOLDER) if isinstance(model, bytes) else None
    if not (weights or folder):
        return model
    source = open_source(model)
    external = ExternalData(Path(folder, "model").absolute() if folder else source.path, True, weights.files)
    with as_translated():
        built = source.build_with(weights.external | weights.shared, external)
    known = {name for graph in graphs.all_graphs(built.graph) for name in graph.initializers}
    if unknown := weights.external.keys() - known:
        raise failure(InvalidArgument, f"the model has no initializer {listed(sorted(unknown))}.\nCheck the names.")
    constants = {node.outputs[0].name for node in built.graph.all_nodes() if node.op_type == "Constant"}
    if fixed := weights.shared.keys() & constants - known:  # onnxruntime takes those nodes for initializers.
        raise refusal(f"replacing the Constant node {listed(sorted(fixed))}", "Make it an initializer.")
    return built
