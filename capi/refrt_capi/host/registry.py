"""The libraries that this process has loaded, by name or by path, and their release in good order."""

import atexit
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

from refrt import _forks
from refrt.errors import InvalidInputError, ProviderError, listed, quoted
from refrt_capi.api.devices import EpDevice
from refrt_capi.host.hardware import chosen_description
from refrt_capi.host.library import Library


class _User(Protocol):
    def close(self) -> None: ...


lock = _forks.lock()
_named: dict[str, Library] = {}
_unnamed: dict[tuple[Path, str], Library] = {}
_users: dict[Library, list[_User]] = {}
"""Every open library, with the providers that need it to stay open."""


def register_library(name: str, path: str | os.PathLike[str], *, hardware: str | None = None) -> tuple[EpDevice, ...]:
    """Load a plugin, so that "plugin:NAME" is a provider, and return the devices that it offers.

    `hardware` describes other devices than this machine's, as in "cpu:0x8086,gpu".
    """
    if not isinstance(name, str) or not name or "#" in name:
        raise InvalidInputError(f'a library\'s name is text without "#", which {quoted(name)} is not.')
    if not isinstance(path, str | os.PathLike):
        raise InvalidInputError(f"a library is given by its path, not by {type(path).__name__}.")
    with lock:
        if name in _named:
            raise InvalidInputError(f"a library is registered as {quoted(name)} already.\nUnregister it first.")
        _named[name] = _open(name, _absolute(path), chosen_description(hardware))
        return tuple(_named[name].devices)


def unregister_library(name: str) -> None:
    """Forget a library. Its factories are released once the last session on them is closed."""
    with lock:
        if name not in _named:
            raise InvalidInputError(f"no library is registered as {quoted(name)}; there are {listed(_named)}.")
        _close_if_unused(_named.pop(name))


def ep_devices() -> tuple[EpDevice, ...]:
    """The devices of all registered libraries."""
    with lock:
        return tuple(device for library in _named.values() for device in library.devices)


def provider_name(devices: EpDevice | Sequence[EpDevice]) -> str:
    """The entry for `providers=` that runs on these devices, which are of one execution provider."""
    chosen = list(devices) if isinstance(devices, Iterable) else [devices]
    if not chosen or not all(isinstance(device, EpDevice) for device in chosen):
        raise InvalidInputError("a provider needs one or more devices.\nChoose them from ep_devices().")
    _check_alike(chosen)
    libraries = [library_of(device) for device in chosen]
    return f"plugin:{libraries[0].name}#{','.join(str(device.index) for device in chosen)}"


def library_of(device: EpDevice) -> Library:
    with lock:
        if device not in ep_devices():
            raise InvalidInputError(f"the library {quoted(device.library_name)} of these devices is unregistered.")
        return _named[device.library_name]


def find(argument: str, hardware: str | None) -> tuple[Library, list[EpDevice]]:
    """What follows "plugin:": a registered name or a path, and after "#" the numbers of devices."""
    numbered = re.fullmatch(r"(.*)#([0-9]{1,9}(?:,[0-9]{1,9})*)", argument)
    library = library_for(numbered[1] if numbered else argument, hardware)
    if not library.devices:
        raise ProviderError(
            f"{quoted(library.path)} offers no device on this hardware ({', '.join(map(str, library.hardware))}).\n"
            + "".join(f"{objection}\n" for objection in library.objections())
            + 'To show it other hardware, set the option "refrt.hardware" or the variable REFRT_PLUGIN_HARDWARE, '
            'as in "cpu:0x8086,gpu".'
        )
    numbers = [int(number) for number in numbered[2].split(",")] if numbered else [0]
    if max(numbers) >= len(library.devices):
        raise InvalidInputError(
            f"{quoted(library.path)} has no device {max(numbers)}: it offers {len(library.devices)}, counted from 0."
        )
    devices = [library.devices[number] for number in numbers]
    _check_alike(devices)
    return library, devices


def library_for(target: str, hardware: str | None) -> Library:
    """A library that is given by its path stays loaded, for the next session."""
    if not target:
        raise InvalidInputError('the provider "plugin" needs a library.\nWrite plugin:PATH.')
    with lock:
        if target in _named:
            if hardware is not None:
                raise InvalidInputError(f"the hardware of {quoted(target)} was settled when it was registered.")
            return _named[target]
        key = _absolute(target), chosen_description(hardware)
        if key not in _unnamed:
            _unnamed[key] = _open(None, *key)
        return _unnamed[key]


def attach(library: Library, user: _User) -> None:
    with lock:
        _users[library].append(user)


def detach(library: Library, user: _User) -> None:
    with lock:
        if user in _users.get(library, ()):
            _users[library].remove(user)
            _close_if_unused(library)


def close_all() -> None:
    """Some plugins crash at exit unless their providers, and then their factories, were released."""
    with lock:
        _named.clear()
        _unnamed.clear()
        for library, users in reversed(list(_users.items())):
            for user in reversed(list(users)):
                user.close()
            _close_if_unused(library)


def _absolute(path: str | os.PathLike[str]) -> Path:
    """Links stay as they are, since a library finds its own dependencies beside the path that it was loaded by."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def _open(name: str | None, path: Path, description: str) -> Library:
    library = Library(name, path, description)
    _users[library] = []
    return library


def _close_if_unused(library: Library) -> None:
    if _users.get(library) == [] and library not in (*_named.values(), *_unnamed.values()):
        del _users[library]
        library.close()


def _check_alike(devices: Sequence[EpDevice]) -> None:
    if len({(device.library_name, device.ep_name) for device in devices}) != 1:
        names = listed(dict.fromkeys(device.ep_name for device in devices))
        raise InvalidInputError(f"a provider runs on devices of one execution provider, but these are of {names}.")


atexit.register(close_all)
if hasattr(os, "register_at_fork"):  # A child has none of a plugin's threads, so releasing there would hang.
    os.register_at_fork(after_in_child=lambda: atexit.unregister(close_all))
