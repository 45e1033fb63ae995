"""The check of import circles and private names finds each planted fault, and passes what is allowed."""

import pytest

from tools.check_structure import faults

OWNER = """
_LIMIT = 1
def _helper(): ...
class Box:
    def __init__(self): self._content = 1
    def _open(self): ...
def peek(box): return box._content
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    def check(user, owner=OWNER):
        files = {"__init__": "", "user": user, "owner": owner, "inner/__init__": "", "inner/_hidden": "x = 1"}
        files["inner/friend"] = "from planted.inner import _hidden\nfrom planted.inner._hidden import x"
        for name, text in files.items():
            path = tmp_path / "planted" / f"{name}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        return list(faults(["planted"]))

    return check


@pytest.mark.parametrize(
    "back",
    [
        "import planted.user",
        "from . import user",
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from planted.user import Thing",
        "def late():\n    from planted.user import Thing",
        "import importlib\nlate = lambda: importlib.import_module('planted.user')",
    ],
)
def test_a_circle(check, back):
    (fault,) = check("from planted import owner", back)
    assert fault.startswith("import circle") and "planted.user -> planted.owner" in fault


@pytest.mark.parametrize(
    ("user", "name"),
    [
        ("from planted.owner import _helper", "_helper"),
        ("from .owner import _LIMIT as limit", "_LIMIT"),
        ("from planted import owner\nowner._LIMIT", "_LIMIT"),
        ("import planted.owner\nplanted.owner._helper()", "_helper"),
        ("from planted.inner._hidden import x", "_hidden"),
        ("import planted.inner._hidden", "_hidden"),
        ("def f(box): box._open()", "_open"),
        ("def f(box): box._content = 2", "_content"),
        ("def f(box): getattr(box, '_content')", "_content"),
        ("class Crate:\n    def f(self): self.box._content", "_content"),
        ("from planted.owner import Box\nclass Crate:\n    _content = 1\ndef f(box: Box): box._content", "_content"),
    ],
)
def test_a_private_name(check, user, name):
    (fault,) = check(user)
    assert f"user.py:{len(user.splitlines())}:" in fault and name in fault


def test_what_is_allowed(check):
    user = """
from planted.owner import Box
class Crate(Box):
    _content = 2
    def f(self): return self._open(), super()._open(), self.__dict__
def peek(crate: Crate, point): return crate._content, point._replace(x=1)
"""
    assert check(user) == []
