"""Checks the form of a call, so that a slip in it gets the same kind of error as any other."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, get_args

import numpy as np

from refrt.errors import InvalidInputError, listed, quoted, suggestion


def one_of(what: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidInputError(
            f"{what} is {quoted(value)}, but must be one of {listed(choices)}.{suggestion(value, choices)}"
        )
    return value


def with_checked_arguments(method: Callable[..., Any]) -> Callable[..., Any]:
    signature, name = inspect.signature(method), method.__name__
    parameters = list(signature.parameters.values())[1:]
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    options = [option for parameter in parameters for option in _option_names(parameter)]
    flags = [p.name for p in parameters if isinstance(p.default, bool)]
    usage = f"It takes {', '.join(positional)}, and as keywords {listed(options, len(options))}."

    @functools.wraps(method)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        for key, value in keywords.items():
            if key not in options and key not in positional:
                raise InvalidInputError(f"{name}: there is no option {quoted(key)}.{suggestion(key, options)}\n{usage}")
            if key in flags and not (isinstance(value, int | np.integer | np.bool_) and value in (0, 1)):
                raise InvalidInputError(f"{name}: {key} is {quoted(value)}, but must be True or False.")
        try:
            signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise InvalidInputError(f"{name}: {error}.\n{usage}") from None
        return method(*arguments, **keywords)

    return checked


def _option_names(parameter: inspect.Parameter) -> list[str]:
    if parameter.kind is parameter.VAR_KEYWORD:  # Its annotation unpacks a TypedDict.
        return list(get_args(parameter.annotation)[0].__annotations__)
    return [parameter.name] if parameter.kind is parameter.KEYWORD_ONLY else []
