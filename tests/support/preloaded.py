"""Importing this imports the whole product, for the launcher to fork from."""

import gc
import pkgutil
from importlib import import_module

import dns.rdata

import egress_proxy

for module in pkgutil.walk_packages(egress_proxy.__path__, "egress_proxy."):
    if not module.name.endswith("._core"):  # the product itself decides whether to load its compiled part
        import_module(module.name)
# What the product loads only when it is needed, which would cost each process half a second.
for name in "kubernetes.client", "kubernetes.config", "dns._trio_backend":
    import_module(name)
dns.rdata.load_all_types(disable_dynamic_load=False)
gc.freeze()
