"""The conformance suite for kernels."""

import functools
import math
import types
from collections.abc import Iterator
from typing import Any, get_args

import attrs
import pytest
import torch

import optap
from optap.testing import Suite
from optap_plugins.dtypes.formats.jobs import job_of
from optap_plugins.features.quantization.quant_error import QuantStat, measure
from optap_plugins.features.quantization.site_format import SiteFormat
from optap_plugins.features.record.matrix_sums import matrix_sums
from optap_plugins.features.stats.measure import summarize
from optap_plugins.features.stats.summary import Stat
from optap_plugins.kernels import Kernel, Kernels, QuantErrorJob, RoundTripJob, SketchJob

_FORMATS: list[tuple[str, dict[str, Any]]] = [
    *((name, {}) for name in ("mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4", "mxint8", "nvfp4")),
    *((name, {}) for name in ("fp8_e4m3", "fp8_e5m2", "int8", "int4", "float")),
    ("mxfp8", {"scaling": "rceil"}),
    ("mxfp4", {"block_size": 12}),
    ("nvfp4", {"block_size": (16, 16)}),
    ("fp8_e4m3", {"scaling": "row"}),
    ("fp8_e4m3", {"scaling": "none"}),
    ("fp8_e4m3", {"margin": 2}),
    ("int4", {"block_size": 32}),
    ("int8", {"affine": True}),
]
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@attrs.define
class _Watched:
    """Wraps the plugin under test, to count its results and keep the errors that `Kernels` only warns of."""

    provider: Any
    errors: list[Exception] = attrs.Factory(list)
    served: int = 0

    def kernel(self, job: object, dtype: torch.dtype, device: torch.device) -> Kernel | None:
        try:
            kernel = self.provider.kernel(job, dtype, device)
        except Exception as error:
            self.errors.append(error)
            return None
        return None if kernel is None else functools.partial(self._run, kernel)

    def _run(self, kernel: Kernel, tensor: torch.Tensor, *others: torch.Tensor) -> Any:
        before = _bits(tensor)
        result = kernel(tensor, *others)
        assert torch.equal(_bits(tensor), before), "A kernel writes to the tensor that it is given."
        self.served += result is not None
        return result


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """With one pattern for all NaNs, whose sign and payload torch does not keep either."""
    return tensor.masked_fill(tensor.isnan(), math.nan).view(_BITS[tensor.itemsize])


def _assert_close(got: Any, expected: Any, what: str, scale: float = 0.0) -> None:
    if isinstance(expected, dict):
        assert got == expected, f"{what} is {got}, not {expected}."
        return
    got, expected = float(got), float(expected)
    is_close = math.isclose(got, expected, rel_tol=1e-12, abs_tol=1e-12 * scale if scale < math.inf else 0)
    assert is_close or (math.isnan(got) and math.isnan(expected)), f"{what} is {got}, not {expected}."


class KernelSuite(Suite):
    """Holds each kernel that a plugin offers against torch's path, on usual and extreme tensors.

    A property test can hand its own tensors to the ``check_*`` methods. Each says whether a kernel ran.
    """

    kind = "kernel"
    device: str = "cpu"
    """The device that the plugin's kernels are for."""

    def check_summary(self, tensor: torch.Tensor, stats: tuple[Stat, ...] | None = None) -> bool:
        """`stats`, or all, agree to 1e-12. For the mean, that is relative to the mean magnitude."""
        watched, stats = _Watched(self.create()), stats or get_args(Stat)
        got = summarize(tensor, stats, kernels=Kernels({self.name: watched})).result()
        if self._has_served(watched):
            scale = float(tensor.double().abs().mean())
            for stat, expected in summarize(tensor, stats).result().items():
                _assert_close(got[stat], expected, f"{stat} of {_describe(tensor)}", scale * (stat == "mean"))
        return bool(watched.served)

    def check_round_trip(self, tensor: torch.Tensor, format: str, **options: Any) -> bool:
        """The rounded tensor has the same bits and strides."""
        watched = _Watched(self.create())
        got = _format(format, options, {self.name: watched}).round_trip(tensor)
        if self._has_served(watched):
            expected, what = _format(format, options, {}).round_trip(tensor), f"{format} {options}"
            kinds = [(one.dtype, one.device, one.shape, one.stride()) for one in (got, expected)]
            assert kinds[0] == kinds[1], f"{what} gives {kinds[0]}, not {kinds[1]}."
            wrong = _bits(got) != _bits(expected)
            assert not wrong.any(), (
                f"{what} of {_describe(tensor)} rounds {tensor[wrong][:3].tolist()} "
                f"to {got[wrong][:3].tolist()}, not {expected[wrong][:3].tolist()}."
            )
        return bool(watched.served)

    def check_quant_error(self, tensor: torch.Tensor, format: str, **options: Any) -> bool:
        """The totals of ``quant_stats`` agree to 1e-12."""
        watched = _Watched(self.create())
        got = _totals(_format(format, options, {self.name: watched}), tensor)
        if self._has_served(watched):
            for name, expected in _totals(_format(format, options, {}), tensor).items():
                _assert_close(got[name], expected, f"{name} of {format} {options} on {_describe(tensor)}")
        return bool(watched.served)

    def check_sketch(self, matrix: torch.Tensor) -> bool:
        """The hashes are equal, and the sums agree as closely as float32 allows."""
        watched, (height, width) = _Watched(self.create()), matrix.shape
        generator = torch.Generator().manual_seed(0)
        dtype = torch.promote_types(matrix.dtype, torch.float32)
        rows, across = (
            torch.randn(size, generator=generator, dtype=dtype) for size in ((2, height), (width,))
        )
        keys = torch.randint(-(2**31), 2**31, (width,), generator=generator, dtype=torch.int32)
        given = [one.to(matrix.device) for one in (matrix.contiguous(), rows, across, keys)]
        kernel = watched.kernel(SketchJob(), matrix.dtype, matrix.device)
        got: Any = kernel and kernel(*given)
        if self._has_served(watched):
            expected, sizes = matrix_sums(*given), matrix_sums(*(one.abs() for one in given))
            assert torch.equal(got["hashes"], expected["hashes"]), (
                f"The hashes of {_describe(matrix)} differ."
            )
            for name in ("columns", "norms", "products"):
                # Whether a sum overflows depends on its order.
                is_close = (got[name] - expected[name]).abs() <= 1e-5 * sizes[name] + 1e-18
                is_right = got[name].dtype is dtype and bool((is_close | ~sizes[name].isfinite()).all())
                assert is_right, f"The {name} of {_describe(matrix)} differ."
                assert got[name].isnan()[sizes[name].isnan()].all(), f"The {name} have lost a NaN."
        return bool(watched.served)

    @staticmethod
    def _has_served(watched: _Watched) -> bool:
        if watched.errors:
            raise AssertionError("kernel() raises. It must return None to decline.") from watched.errors[0]
        return bool(watched.served)

    def _tensors(self) -> Iterator[torch.Tensor]:
        x = torch.randn(37, 96, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        holes = x.masked_fill(x.abs() < 0.3, 0)
        holes[1], holes[2, 5], holes[3, 40], holes[4, 90] = -0.0, math.nan, math.inf, -math.inf
        ties = torch.arange(-1024, 1024).double().view(-1, 64) / 16
        for dtype in _DTYPES:
            info = torch.finfo(dtype if dtype.itemsize < 8 else torch.float32)
            extremes = (x / x.abs().max() * info.max, x * info.tiny, x + 1000, x * 0)
            for values in (x, holes, ties, *extremes):
                yield values.to(self.device, dtype)
            x_here = x.to(self.device, dtype)
            yield from (x_here.T, x_here[:, :45], x_here[::2, ::3], x_here[0, :1], x_here[:1].expand(3, 96))

    def test_its_statistics_are_those_of_torch(self) -> None:
        choices: list[tuple[Stat, ...]] = [
            get_args(Stat),
            ("min", "max", "mean", "std"),
            ("amax",),
            ("l2_norm",),
        ]
        if not sum(self.check_summary(tensor, stats) for tensor in self._tensors() for stats in choices):
            pytest.skip("It has no kernel for statistics.")

    def test_its_round_trips_are_those_of_torch(self) -> None:
        cases = ((tensor, *format) for tensor in self._tensors() for format in _FORMATS)
        if not sum(self.check_round_trip(tensor, name, **options) for tensor, name, options in cases):
            pytest.skip("It has no kernel for a round trip.")

    def test_its_rounding_errors_are_those_of_torch(self) -> None:
        cases = ((tensor, *format) for tensor in self._tensors() for format in _FORMATS)
        if not sum(self.check_quant_error(tensor, name, **options) for tensor, name, options in cases):
            pytest.skip("It has no kernel for quant_stats.")

    def test_its_sketches_are_those_of_torch(self) -> None:
        if not sum(self.check_sketch(tensor) for tensor in self._tensors() if tensor.dim() == 2):
            pytest.skip("It has no kernel for sketches.")

    def test_it_declines_what_it_does_not_know(self) -> None:
        jobs: list[Any] = [object()]
        for name, options in _FORMATS:
            for kind in (RoundTripJob, QuantErrorJob):
                job = job_of(_format(name, options, {}), kind)
                assert job is not None
                future = {"options": {**job.options, "new": True}, "changed": job.changed | {"new"}}
                jobs += [attrs.evolve(job, **future), attrs.evolve(job, format="new")]  # type: ignore[arg-type]
        for job in jobs:
            kernel = self.create().kernel(job, torch.float32, torch.device(self.device))
            assert kernel is None, (
                f"It offers a kernel for {job}. Later versions of optap add jobs and options."
            )


def _format(name: str, options: dict[str, Any], providers: dict[str, Any]) -> Any:
    format = optap.plugins.create("dtype", name, **options)
    format._kernels = Kernels(providers)
    return format


def _totals(format: Any, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    site: Any = types.SimpleNamespace(summed_axes=None, notes={}, gemm=None, seed=0)
    return measure(SiteFormat("", format), site, [tensor], get_args(QuantStat))


def _describe(tensor: torch.Tensor) -> str:
    return f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} and strides {tensor.stride()}"
