"""How each operator is expressed in the tracer's tensors. Each is tested against its twin in `refrt.ops`."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
