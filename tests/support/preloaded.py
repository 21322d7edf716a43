"""Importing this imports the whole product, for the launcher to fork from."""

import gc
import pkgutil
from importlib import import_module

import egress_proxy

for module in pkgutil.walk_packages(egress_proxy.__path__, "egress_proxy."):
    if not module.name.endswith("._core"):  # the product itself decides whether to load its compiled part
        import_module(module.name)
gc.freeze()
