"""Turns onnxruntime's session options, config entries and optimizer names into keywords of `refrt.load`."""

import re
import warnings
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from refrt.compat._errors import Fail, InvalidArgument, failure, refusal
from refrt.compat._options import GraphOptimizationLevel, RunOptions, SessionOptions, entries_of
from refrt.compat._providers import CUDA, GPU_MEMORY, TF32, Choice
from refrt.compat._saving import Destination
from refrt.compat._weights import FOLDER
from refrt.errors import quoted
from refrt.passes.pipeline import PASSES
from refrt.session.ep_context.writer import EpContextDumpConfig

_LEVELS = {GraphOptimizationLevel.ORT_DISABLE_ALL: "none", GraphOptimizationLevel.ORT_ENABLE_BASIC: "basic"}

_NO_FALLBACK = "session.disable_cpu_ep_fallback"
_NO_QDQ_FUSION = "session.disable_quant_qdq"
_DISABLED = "optimization.disable_specified_optimizers"
_CONTEXT_ENABLE, _CONTEXT_PATH, _CONTEXT_EMBED = "ep.context_enable", "ep.context_file_path", "ep.context_embed_mode"
_FORMATS = ("session.load_model_format", "session.save_model_format")
_WEIGHTS_NAME = "session.optimized_model_external_initializers_file_name"
_WEIGHTS_THRESHOLD = "session.optimized_model_external_initializers_min_size_in_bytes"
_STRICT_SHAPES = "session.strict_shape_type_inference"
_HONORED = (
    *(_NO_FALLBACK, _NO_QDQ_FUSION, _DISABLED, _CONTEXT_ENABLE, _CONTEXT_PATH, _CONTEXT_EMBED),
    *(*_FORMATS, _WEIGHTS_NAME, _WEIGHTS_THRESHOLD, _STRICT_SHAPES, FOLDER),
)
# Entries that tune onnxruntime's threads, memory, kernels and rewrites. None of them changes what a model means.
_NEUTRAL = (
    "mlas.*",
    "optimization.*",
    "session.allow_released_opsets_only",
    "session.disable_aot_function_inlining",
    "session.disable_prepacking",
    "session.disable_*qdq*",
    "session.dynamic_block_base",
    "session.enable_quant_qdq_cleanup",
    "session.force_spinning_stop",
    "session.graph_optimizations_loop_level",
    "session.int??_op.*",
    "session.intra_op_thread_affinities",
    "session.prepack.*",
    "session.qdq*",
    "session.set_denormal_as_zero",
    "session.use_*",
    "session.x64quantprecision",
)
_NEUTRAL_FOR_RUNS = {"memory.enable_memory_arena_shrinkage", "disable_synchronize_execution_providers"}
# onnxruntime's optimizers that have a counterpart. Any other names a rewrite that refrt never makes.
_COUNTERPARTS = {
    "*AttentionFusion*": "fuse_attention",
    "*LayerNormFusion*": "fuse_rows",
    "*ActivationFusion": "fuse_epilogue",
    "MatMulAddFusion": "fuse_epilogue",
    "*GeluFusion*": "fuse_elementwise",
    "CommonSubexpressionElimination": "share_duplicates",
    "ConstantFolding": "fold_constants",
    "EliminateIdentity": "remove_identities",
    "QDQSelectorActionTransformer": "fuse_quantized",
    "TransposeOptimizer*": "merge_transposes",
}


def load_arguments(options: SessionOptions, choices: list[Choice], disabled: Collection[str]) -> dict[str, Any]:
    entries = dict(entries_of(options))
    own = {key: entries.pop(key) for key in _HONORED if key in entries}
    has_plugin = any(choice.is_plugin for choice in choices)
    _refuse_unknown(entries, own, has_plugin)
    arguments: dict[str, Any] = {
        "threads": options.intra_op_num_threads if options.intra_op_num_threads > 0 else None,
        "optimization": _LEVELS.get(options.graph_optimization_level, "all"),
        "disabled_passes": _disabled_passes(disabled, own),
        "allow_native_code": has_plugin,  # Whoever adds a plugin has already let native code in.
        "strict": _flag(own, _NO_FALLBACK),
        "ep_context": _context_config(own, has_plugin),
    }
    if all(choice.is_cpu for choice in choices):
        if arguments["strict"]:
            raise failure(Fail, f"{_NO_FALLBACK} is set, but the CPU is the only provider.\nAdd another.")
        return {**arguments, "device": "cpu"}
    providers = [(choice.provider, _provider_options(choice, entries)) for choice in choices]
    limits = [choice.options[GPU_MEMORY] for choice in choices if choice.name == CUDA and GPU_MEMORY in choice.options]
    return {**arguments, "providers": providers, "memory_limit": _size(GPU_MEMORY, limits[0]) if limits else None}


def _provider_options(choice: Choice, entries: dict[str, str]) -> dict[str, str]:
    if choice.is_plugin:
        return entries | choice.options
    return {key: value for key, value in choice.options.items() if key == TF32}


def plugin_run_options(options: RunOptions, has_plugin: bool) -> dict[str, Any] | None:
    """What a session's plugins are told about a run."""
    if has_plugin:
        own = {"tag": options.logid, "log_severity": options.log_severity_level}
        own["log_verbosity"] = options.log_verbosity_level
        return entries_of(options) | {f"refrt.{key}": value for key, value in own.items()}
    for key in entries_of(options).keys() - _NEUTRAL_FOR_RUNS:
        raise refusal(f"the run config entry {quoted(key)} without a plugin", "Leave it out.")
    return None


def optimized_destination(options: SessionOptions) -> Destination | None:
    if not options.optimized_model_filepath:
        return None
    threshold = _size(_WEIGHTS_THRESHOLD, entries_of(options).get(_WEIGHTS_THRESHOLD, "1024"))
    return Destination(
        Path(options.optimized_model_filepath).absolute(), entries_of(options).get(_WEIGHTS_NAME), threshold
    )


def compile_arguments(options: SessionOptions, choices: list[Choice], level: GraphOptimizationLevel) -> dict[str, Any]:
    """Only plugins take nodes, so that the others stay standard ONNX, which onnxruntime can run too."""
    arguments = load_arguments(options, choices, ())
    plugins = {choice.provider for choice in choices if choice.is_plugin}
    providers = [(name, own) for name, own in arguments.get("providers", ()) if name in plugins]
    return arguments | {
        "providers": [*providers, "reference"],
        "strict": arguments["strict"] and bool(providers),
        "optimization": _LEVELS.get(level, "all"),
        "ep_context": None,
    }


def _context_config(own: Mapping[str, str], has_plugin: bool) -> EpContextDumpConfig | None:
    """Without a plugin onnxruntime writes no model. One of the JIT's would be refused when the program loads it."""
    if not _flag(own, _CONTEXT_ENABLE):
        return None
    if not has_plugin:
        warnings.warn(f"{_CONTEXT_ENABLE} is set, but the session has no plugin, so no model is written.", stacklevel=6)
        return None
    return EpContextDumpConfig(True, own.get(_CONTEXT_PATH) or None, int(_flag(own, _CONTEXT_EMBED)))


def _refuse_unknown(entries: Mapping[str, str], own: Mapping[str, str], has_plugin: bool) -> None:
    for key in _FORMATS:
        if own.get(key, "") not in ("", "ONNX"):
            raise refusal(f"the model format {quoted(own[key])}", f"Use an .onnx file, and leave out {key}.")
    if _flag(own, _STRICT_SHAPES):
        raise refusal(_STRICT_SHAPES, "No result of refrt depends on a declared shape. Leave it out.")
    for key in entries:
        neutral = any(fnmatchcase(key, pattern) for pattern in _NEUTRAL)
        for_a_provider = key.startswith("ep.") and not key.startswith("ep.context_")
        if not (neutral or for_a_provider or (has_plugin and not key.startswith(("session.", "ep.")))):
            raise refusal(f"the session config entry {quoted(key)}", "Check its spelling, or leave it out.")


def _flag(entries: Mapping[str, str], key: str) -> bool:
    value = entries.get(key, "0")
    if value not in ("0", "1"):
        raise failure(InvalidArgument, f'{key} is "0" or "1", not {quoted(value)}.')
    return value == "1"


def _size(key: str, value: str) -> int:
    if not re.fullmatch(r"[0-9]{1,20}", value):
        raise failure(InvalidArgument, f"{key} is a number of bytes, not {quoted(value)}.")
    return int(value)


def _disabled_passes(disabled: Collection[str], entries: Mapping[str, str]) -> list[str]:
    names = [*disabled, *re.findall(r"[^,;\s]+", entries.get(_DISABLED, ""))]
    if _flag(entries, _NO_QDQ_FUSION):
        names.append("fuse_quantized")
    wanted = {own for pattern, own in _COUNTERPARTS.items() if any(fnmatchcase(name, pattern) for name in names)}
    return [item.name for item in PASSES if item.name in wanted or item.name in names]
