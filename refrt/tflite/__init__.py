"""Reads TFLite models and lowers them to standard ONNX. `refrt.load` does so by itself."""

from typing import TYPE_CHECKING, Any

from refrt import _forks
from refrt.tflite.interface import LoweredModel, Port

if TYPE_CHECKING:
    from refrt.tflite.lowering import lower

__all__ = ["LoweredModel", "Port", "lower"]


def __getattr__(name: str) -> Any:
    """Every session imports this package, and few need its reader."""
    if name == "lower":
        return _forks.imported(f"{__name__}.lowering").lower
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
