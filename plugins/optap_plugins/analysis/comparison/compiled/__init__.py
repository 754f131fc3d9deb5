"""Check code under ``torch.compile`` against the same code run eagerly.

`compilers` finds the compiled regions, `investigation` has the stages in order, and
docs/internals/compile.md the method.
"""

from optap_plugins.analysis.comparison.compiled.compilers import Compiler, Regions, run_eagerly
from optap_plugins.analysis.comparison.compiled.conclusions import check_compiled

__all__ = ["Compiler", "Regions", "check_compiled", "run_eagerly"]
