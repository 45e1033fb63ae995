"""The building of the stub, and the interpreter that it starts."""

import os
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from refrt._stub import building, library_path
from refrt.errors import UnsupportedError

# A host that has one slot, and asks for the plugin from several threads at once.
HOST = r"""
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
void* CreateEpFactories(const char*, const void*, const void*, void**, size_t, size_t*);
static void* create_status(int code, const char* message) { return (void*)message; }
static void* api[] = {create_status};
static void* get_api(unsigned version) { return api; }
static void* base[] = {get_api};
static void* ask(void* room) { return CreateEpFactories("name", base, 0, 0, (size_t)room, 0); }
int main(void) {
  pthread_t threads[4];
  for (int i = 0; i < 4; i++) pthread_create(&threads[i], 0, ask, (void*)7);
  for (int i = 0; i < 4; i++) { void* status; pthread_join(threads[i], &status); printf("%zu ", (size_t)status); }
  printf("%d\n", signal(SIGINT, SIG_DFL) == SIG_DFL);
  puts(ask(0));
}
"""
PLUGIN = """
import sys, types
def create_factories(name, host, logger, factories, room, count):
    return room * 6 if room else sys.exit("no room")
sys.modules["refrt_capi"] = types.ModuleType("refrt_capi")
sys.modules["refrt_capi.plugin"] = sys.modules[__name__]
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REFRT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def run_host(folder):
    (folder / "host.c").write_text(HOST)
    (folder / "sitecustomize.py").write_text(PLUGIN)
    subprocess.run(["cc", "host.c", library_path(), "-pthread", "-o", "host"], cwd=folder, check=True)
    return subprocess.run([folder / "host"], env={"PYTHONPATH": str(folder)}, capture_output=True, text=True)


def test_a_native_process_gets_one_interpreter_and_keeps_its_signals(tmp_path):
    ended = run_host(tmp_path)
    assert ended.stdout == "42 42 42 42 1\nrefrt cannot answer native code: SystemExit('no room')\n"
    assert ended.returncode == 0


def test_a_python_without_a_shared_library_says_so(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(building, "_shared_python", lambda: "libpython-absent.so")
    ended = run_host(tmp_path)
    assert "refrt cannot start Python: libpython-absent.so" in ended.stdout
    assert ended.returncode == 0


def test_builds_at_once_agree_and_a_damaged_file_is_mended_without_a_compiler(cache, monkeypatch):
    with ThreadPoolExecutor(2) as pool:
        (path,) = set(pool.map(lambda _: library_path(), range(2)))
    whole = path.read_bytes()
    path.write_bytes(whole[:100])
    monkeypatch.setenv("CC", "absent")
    assert library_path().read_bytes() == whole
    assert path.is_relative_to(cache)


def test_a_cache_that_others_can_change_is_not_used(cache):
    cache.mkdir()
    cache.chmod(0o777)
    path = library_path()
    assert not list(cache.iterdir())
    assert not path.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH) and path.stat().st_uid == os.getuid()


@pytest.mark.parametrize(("compiler", "message"), [("absent", "needs a C compiler"), ("false", "cannot build")])
def test_without_a_working_compiler_the_error_says_why(cache, monkeypatch, compiler, message):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(UnsupportedError, match=message):
        library_path()
