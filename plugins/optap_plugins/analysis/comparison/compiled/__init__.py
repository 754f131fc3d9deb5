"""Check code under ``torch.compile`` against the same code run eagerly.

`compilers` finds the compiled regions, `investigation` has the stages in order, and
docs/internals/compile.md the method.
"""

from optap_plugins.analysis.comparison.compiled.compilers import Regions, run_eagerly
from optap_plugins.analysis.comparison.compiled.conclusions import check_compiled
from optap_plugins.analysis.comparison.compiled.nonfinite import CompiledCheck, check_model
from optap_plugins.analysis.comparison.compiled.watching import GraphWatch

__all__ = ["CompiledCheck", "GraphWatch", "Regions", "check_compiled", "check_model", "run_eagerly"]
