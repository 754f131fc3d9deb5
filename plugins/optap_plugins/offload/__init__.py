"""The offload engine: the work behind `optap.offload` and `optap.runtime.Offloaded`.

Each layer imports only from those below it:

- `engine` is what the core calls. It makes a `runner` for each module.
- `runner` takes each call. `planner` finds or makes the `batch_plan` for the call's shapes, and that runs
  one `bound_executable` for each piece of the batch.
- `export` turns the module into what a backend compiles, caches that, and notices when it is out of date.
- `batching` finds the batch and sequence axes, and whether padding and splitting along them is safe.
- `flattening` presents a module as a function from plain tensors to plain tensors.
"""

import optap
from optap.hookspecs import Register


@optap.hookimpl
def optap_register_offload_engines(register: Register) -> None:
    register("default", "optap_plugins.offload.engine:Engine")
