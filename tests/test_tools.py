"""Most tools take too long for a test, and mypy does not read them. This at least keeps their imports true."""

import subprocess
import sys

from tests.support import ROOT


def test_every_tool_can_be_imported():
    names = [path.stem for path in (ROOT / "tools").glob("*.py") if path.stem != "export_models"]  # It needs torch.
    command = [sys.executable, "-c", f"import {', '.join(names)}"]
    ended = subprocess.run(command, cwd=ROOT / "tools", capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
