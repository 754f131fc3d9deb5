"""The private names of torch that this package uses."""

import sys
from typing import Any

INDUCTOR_CONFIG = "torch._inductor.config"
NO_CACHES = f"{INDUCTOR_CONFIG}.patch(fx_graph_cache=False)"
_CONFIGS = ("torch._dynamo.config", "torch._functorch.config", INDUCTOR_CONFIG)
# They are about this machine, and not about what is computed.
_LOCAL = ("compile_threads", "worker_start_method", "debug_dir_root", "base_dir", "trace.", "repro_")


def changed_compiler_settings() -> dict[str, dict[str, Any]]:
    """For each config module of the compiler that is loaded, the values that are not the defaults."""
    found = {}
    for name in _CONFIGS:
        if (module := sys.modules.get(name)) is not None:
            changed = module._get_dict(skip_default=True)
            found[name] = {key: getattr(module, key) for key in changed if not key.startswith(_LOCAL)}
    return found
