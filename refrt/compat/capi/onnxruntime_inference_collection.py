"""The session's classes, under the name of the module that defines them in onnxruntime."""

from refrt.compat._binding import IOBinding
from refrt.compat._devices import OrtDevice
from refrt.compat._session import InferenceSession
from refrt.compat._value import OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue"]
