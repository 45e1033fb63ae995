"""`refrt exec` puts this folder on PYTHONPATH, so that each Python process of the program starts by running this.

It imports nothing heavy, and must parse in any Python 3 that the program may start.
"""

import importlib
import importlib.util
import json
import os
import sys
from importlib.machinery import PathFinder
from types import ModuleType

_MODULES = "refrt.compat._exec.modules"


class Finder:
    """Hands each import of onnxruntime to refrt, which is loaded only then."""

    refrt_exec = True

    def __init__(self, settings: "dict[str, object]") -> None:
        self.settings = settings

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name.partition(".")[0] != "onnxruntime":
            return None
        return self.load().find_spec(name)

    def find_distributions(self, context: object = None) -> object:
        """Some clients ask for onnxruntime's version before they import it."""
        return self.load().find_distributions() if getattr(context, "name", None) == "onnxruntime" else ()

    def load(self) -> ModuleType:
        """The stub calls this too, before it imports refrt."""
        if _MODULES not in sys.modules:
            if importlib.util.find_spec("refrt") is None:
                self._borrow_refrt()
            self._check_packages()
            has_failed = True
            try:
                importlib.import_module(_MODULES)
                has_failed = False
            finally:  # A package without metadata tells its version only once it is imported.
                self._check_packages(has_failed)
        return importlib.import_module(_MODULES)

    def _check_packages(self, has_failed: bool = False) -> None:
        """The program may catch the error, so `refrt exec` is told too."""
        requirements = importlib.import_module("refrt._requirements")
        outdated = requirements.outdated_packages()
        if outdated:
            message = requirements.explanation(outdated)
            line = json.dumps({"event": "outdated", "process": os.getpid(), "message": message})
            if os.path.exists(str(self.settings["journal"])):
                with open(str(self.settings["journal"]), "a") as journal:
                    journal.write(line + "\n")
            if has_failed or any(package.is_essential for package in outdated):
                raise ImportError("refrt cannot serve onnxruntime: " + message) from None

    def _borrow_refrt(self) -> None:
        """The program has an environment of its own. Its packages stay first, and refrt's fill the gaps."""
        paths = self.settings["path"]
        if self.settings["python"] != sys.implementation.cache_tag or not isinstance(paths, list):
            raise ImportError("refrt is not installed for this version of Python: " + sys.executable)
        sys.path.extend(path for path in paths if path not in sys.path)


def _run_the_shadowed_module() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if os.environ.get("REFRT_EXEC"):
    # The precise types of a finder's methods would need more imports.
    sys.meta_path.insert(0, Finder(json.loads(os.environ["REFRT_EXEC"])))  # type: ignore[arg-type]
_run_the_shadowed_module()
