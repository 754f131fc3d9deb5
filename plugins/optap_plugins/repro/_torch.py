"""The private names of torch that this package uses."""

import inspect
import sys
from typing import Any

INDUCTOR_CONFIG = "torch._inductor.config"
NO_CACHES = f"{INDUCTOR_CONFIG}.patch(fx_graph_cache=False)"
AOT_BACKENDS = "torch._dynamo.backends.common"
_CONFIGS = ("torch._dynamo.config", "torch._functorch.config", INDUCTOR_CONFIG)
# They are about this machine, and not about what is computed.
_LOCAL = ("compile_threads", "worker_start_method", "debug_dir_root", "base_dir", "trace.", "repro_")


def changed_compiler_settings() -> dict[str, dict[str, Any]]:
    """For each config module of the compiler that is loaded, the values that are not the defaults."""
    found = {}
    for name in _CONFIGS:
        if (module := sys.modules.get(name)) is not None:
            changed = module._get_dict(skip_default=True)
            values = {key: getattr(module, key) for key in changed if not key.startswith(_LOCAL)}
            # torch also counts a setting as changed that a patch has put back to its default.
            found[name] = {key: it for key, it in values.items() if it != module._config[key].default}
    return found


def aot_autograd_arguments(backend: Any) -> dict[str, Any] | None:
    """Those with which ``aot_autograd`` has made this backend. None for any other value."""
    if type(backend) is not getattr(sys.modules.get(AOT_BACKENDS), "AotAutograd", None):
        return None
    given = dict(backend.kwargs)
    # At its first call, it fills in the other compilers, and wraps that of the backward.
    while getattr(given.get("bw_compiler"), "__name__", "") == "_wrapped_bw_compiler":
        given["bw_compiler"] = inspect.getclosurevars(given["bw_compiler"]).nonlocals["bw_compiler_fn"]
    return {key: it for key, it in given.items() if key == "fw_compiler" or it is not given["fw_compiler"]}
