"""Finds providers by name: the built-in ones, and those that packages add as `refrt.providers` entry points."""

import functools
from collections.abc import Callable
from importlib.metadata import entry_points

from refrt import _forks
from refrt.errors import InvalidInputError, ProviderError, listed, quoted, suggestion
from refrt.providers.protocol import Provider, ProviderSettings

_Factory = Callable[[str, ProviderSettings], Provider]
"""Takes what follows the colon in a name such as "plugin:PATH" or "cuda:1", and the settings."""

_MODULES = {"reference": "refrt.providers.reference", "jit": "refrt.providers.jit", "cuda": "refrt.providers.cuda"}
_registered: dict[str, _Factory] = {}


def register_provider(name: str, factory: _Factory | None) -> None:
    """Add a provider under `name` for this process, or with None take it away."""
    if factory is None:
        _registered.pop(name, None)
    else:
        _registered[name] = factory


def create_provider(name: str, settings: ProviderSettings) -> Provider:
    kind, _, argument = name.partition(":")
    return _factory(kind)(argument, settings)


def _factory(kind: str) -> _Factory:
    if kind in _registered:
        return _registered[kind]
    if kind in _MODULES:
        factory: _Factory = _forks.imported(_MODULES[kind]).create_provider
        return factory
    return _installed_factory(kind)


@functools.cache
def _installed_factory(kind: str) -> _Factory:
    installed = entry_points(group="refrt.providers")
    if kind not in installed.names:
        known = [*_MODULES, *_registered, *installed.names]
        raise InvalidInputError(
            f"there is no provider {quoted(kind)}; there are {listed(known)}.{suggestion(kind, known)}"
        )
    try:
        with _forks.without_forks:
            factory: _Factory = installed[kind].load()
    except (ImportError, AttributeError) as error:
        raise ProviderError(
            f"the provider {quoted(kind)} is installed, but cannot be imported: {error}.\nInstall its package again."
        ) from error
    return factory


def refuse_unknown_options(name: str, argument: str, settings: ProviderSettings, known: tuple[str, ...] = ()) -> None:
    """For a provider that takes nothing after a colon, and no options but the `known` ones."""
    if argument:
        raise InvalidInputError(f"the provider {quoted(name)} takes nothing after a colon, but got {quoted(argument)}.")
    for option in settings.options:
        if option not in known:
            raise InvalidInputError(
                f"the provider {quoted(name)} has no option {quoted(option)}; it has {listed(known)}."
            )
