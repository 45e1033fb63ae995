"""The provider for NVIDIA GPUs: the compiler's second back end, and `refrt.ops` on CuPy for what it does not lower.

`planning`, `backend`, `anchors`, `kernels` and `schedule` describe launches, and need no GPU. `machine` runs them, once
`trials` has chosen between the `libraries` and generated kernels. Only `availability` is imported here, since CuPy is
slow to import and may be absent.
"""

import re
from typing import TYPE_CHECKING

from refrt.errors import InvalidInputError, ProviderError, quoted
from refrt.providers.cuda.availability import is_present, probe
from refrt.providers.protocol import Provider, ProviderSettings
from refrt.providers.registry import refuse_unknown_options

if TYPE_CHECKING:
    from refrt.providers.cuda.single import SingleOperators

__all__ = ["create_provider", "is_present", "open_device", "probe"]

_SWITCH = {"0": False, "false": False, "1": True, "true": True}


def create_provider(argument: str, settings: ProviderSettings) -> Provider:
    refuse_unknown_options("cuda", "", settings, known=("use_tf32",))
    if not re.fullmatch(r"[0-9]{0,6}", argument):
        raise InvalidInputError(
            f'the provider "cuda" takes the index of a GPU, as in "cuda:1", not {quoted(argument)}.'
        )
    tf32 = _SWITCH.get(str(settings.options.get("use_tf32", "0")).lower())
    if tf32 is None:
        raise InvalidInputError(f'the option "use_tf32" is "0" or "1", not {quoted(settings.options["use_tf32"])}.')
    index = int(argument or 0)
    _require_usable(index)
    from refrt.providers.cuda.provider import CudaProvider

    return CudaProvider(index, settings, tf32)


def open_device(index: int) -> "SingleOperators":
    """What eager execution needs of one GPU."""
    _require_usable(index)
    from refrt.providers.cuda.single import single_operators

    return single_operators(index)


def _require_usable(index: int) -> None:
    if (obstacle := probe(index)) is not None:
        raise ProviderError(f'GPU {index} cannot be used: {obstacle}.\nUse device="auto" to fall back on the CPU.')
