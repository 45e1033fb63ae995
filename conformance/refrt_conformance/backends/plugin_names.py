"""The names of backends that run a plugin: `HOST:PATH#DEVICES?KEY=VALUE&...`, of which the last two are optional.

The options are part of the name, since a name is all that reaches a worker, and since they change the results.
"""

import re
from collections.abc import Mapping, Sequence
from urllib.parse import parse_qsl, quote, urlencode

from refrt.errors import InvalidInputError, quoted

IN_REFRT, IN_ONNXRUNTIME = "plugin:", "onnxruntime-plugin:"
_HOST_OPTION = "refrt."
_WITH_OPTIONS = re.compile(r"(.*)\?([^?=&/]+=[^?&]*(?:&[^?=&]+=[^?&]*)*)", re.DOTALL)


def split_options(name: str) -> tuple[str, dict[str, str]]:
    """A name without its options, and the options."""
    found = _WITH_OPTIONS.fullmatch(name)
    if found is None:
        return name, {}
    return found[1], dict(parse_qsl(found[2].replace("+", "%2B"), keep_blank_values=True, errors="surrogateescape"))


def split_devices(argument: str) -> tuple[str, list[int]]:
    """The path in what follows the colon, and the numbers of the devices."""
    found = re.fullmatch(r"(.*)#([0-9]{1,9}(?:,[0-9]{1,9})*)", argument, re.DOTALL)
    return (found[1], [int(number) for number in found[2].split(",")]) if found else (argument, [0])


def with_options(names: Sequence[str], options: Mapping[str, str]) -> list[str]:
    """Give `options` to each backend that runs a plugin. Those of refrt's own host do not go to onnxruntime."""
    named, taken = [], set[str]()
    for name in names:
        is_ours = name.startswith(IN_REFRT)
        fitting = {key: value for key, value in options.items() if is_ours or not key.startswith(_HOST_OPTION)}
        if fitting and name.startswith((IN_REFRT, IN_ONNXRUNTIME)):
            taken |= fitting.keys()
            bare, own = split_options(name)
            pairs = sorted((fitting | own).items())
            name = f"{bare}?{urlencode(pairs, safe=':,', quote_via=quote, errors='surrogateescape')}"
        named.append(name)
    for key in options.keys() - taken:
        raise InvalidInputError(
            f"no backend here takes the option {quoted(key)}.\nIt is for a plugin, so add --backend plugin:PATH."
        )
    return named
