"""Compiles the stub for this environment, and keeps it where no other user can replace it."""

import atexit
import contextlib
import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import stat
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

from refrt.compiler import disk_cache
from refrt.errors import UnsupportedError, quoted

_HERE = Path(__file__).parent
_CACHE = "native"
_MAX_COMPILER_LINES = 6
_FLAGS = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-z,nodelete")
# A program asks for the symbol version of the release that it was linked against. A symbol without one fits any.
_VERSIONS = "".join(f"VERS_1.{minor}.{patch} {{}};\n" for minor in range(64) for patch in range(10))
_PRELUDE = """
import sys
sys.path += [path for path in {paths!r} if path not in sys.path]
from refrt._files import signals
signals.leave_to_host()
"""


def library_path() -> Path:
    """The shared library through which native code reaches refrt. It is built on the first call, by a C compiler.

    It stands in for `libonnxruntime.so.1`, and the real onnxruntime can register it as a plugin.
    """
    prelude = _PRELUDE.format(paths=_package_folders())
    settings = {"EXECUTABLE": sys.executable, "LIBPYTHON": _shared_python(), "PRELUDE": prelude}
    flags = ("-Wl,--version-script=versions.txt", "-pthread", "-ldl")
    return _built("library.c", "capi/libonnxruntime.so.1", settings, flags)  # As it lies in onnxruntime's package.


def redirect_path() -> Path:
    """The library for `LD_AUDIT` that makes a process load `library_path` in place of onnxruntime."""
    flags = ("-nostdlib", "-ffreestanding", "-fno-stack-protector")
    return _built("redirect.c", "redirect.so", {"LIBRARY": str(library_path())}, flags)


def _package_folders() -> list[str]:
    """Where refrt's packages lie, in case that this process has found them through a search path of its own."""
    specs = map(importlib.util.find_spec, ("refrt", "refrt_capi"))
    return [str(Path(spec.origin).absolute().parent.parent) for spec in specs if spec and spec.origin]


def _shared_python() -> str:
    """Its path, or else its name for the loader to find. A Python that is linked statically may still come with one."""
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    paths = (Path(folder, name) for folder in (Path(sys.base_prefix, "lib"), sysconfig.get_config_var("LIBDIR") or "/"))
    return next((str(path) for path in paths if path.exists()), name)


def _built(source: str, name: str, settings: dict[str, str], flags: Sequence[str]) -> Path:
    if sys.platform != "linux":
        raise UnsupportedError("refrt's native library is only for Linux.")
    header = "".join(f'#define {key} "{_escaped(value)}"\n' for key, value in settings.items())
    files = {source: (_HERE / source).read_text(), "settings.h": header, "versions.txt": _VERSIONS}
    arguments = [*_FLAGS, source, *flags]
    key = hashlib.sha256(repr((files, arguments, platform.machine(), platform.libc_ver())).encode()).hexdigest()[:24]
    if (cache := disk_cache.folder_path(_CACHE)) is not None:
        with contextlib.suppress(OSError):  # The cache is only a shortcut.
            path = cache.resolve() / key / name
            if _make_private(path.parent):
                return _place(path, _cached(key, files, arguments))
    path = _temporary_folder() / key / name
    return path if path.exists() else _place(path, _compile(files, arguments))


def _escaped(text: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(text))


def _cached(key: str, files: dict[str, str], arguments: list[str]) -> bytes:
    if (code := disk_cache.read(_CACHE, key)) is None:
        code = _compile(files, arguments)
        disk_cache.write(_CACHE, key, code)
    return code


def _compile(files: dict[str, str], arguments: list[str]) -> bytes:
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if (program := shutil.which(compiler[0])) is None:
        raise UnsupportedError(
            f"refrt's native library needs a C compiler, but there is no {quoted(compiler[0])}.\n"
            "Install gcc or clang, or name a compiler in CC."
        )
    with tempfile.TemporaryDirectory(prefix="refrt-stub-") as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        command = [os.path.abspath(program), *compiler[1:], *arguments, "-o", "built.so"]
        ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if ended.returncode:
            said = "\n".join(ended.stderr.splitlines()[:_MAX_COMPILER_LINES])
            raise UnsupportedError(
                f"{quoted(compiler[0])} cannot build refrt's native library:\n{said}\n"
                "Install the C library's headers, or name another compiler in CC."
            )
        return Path(folder, "built.so").read_bytes()


def _make_private(folder: Path) -> bool:
    """Make the folder, and say whether no other user can change what it holds, through its parents either."""
    for step in (*reversed(folder.parents), folder):
        step.mkdir(0o700, exist_ok=True)
        status = step.lstat()
        is_shared = status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and status.st_gid != os.getgid())
        is_guarded = status.st_mode & stat.S_ISVTX and step != folder
        if status.st_uid not in (0, os.getuid()) or (is_shared and not is_guarded):
            return False
    return True


def _place(path: Path, code: bytes) -> Path:
    """Processes that build at once each put a whole file there. One that is intact stays, as it may be loaded."""
    if not (path.exists() and path.read_bytes() == code):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent)  # Only this user may write to it, whatever the umask.
        with open(descriptor, "wb") as file:
            file.write(code)
        os.replace(draft, path)
    return path


@functools.cache
def _temporary_folder() -> Path:
    folder, owner = tempfile.mkdtemp(prefix="refrt-stub-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # A forked child inherits this.
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)
