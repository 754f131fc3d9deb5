"""A Transformer Engine feature, spread into one set of options for each GEMM and tensor."""

from collections.abc import Collection, Iterator
from typing import Any

import attrs

from optap_plugins.dialects.te_values import Value

# Both inputs, then the result.
GEMMS = {
    "fprop": ("activation", "weight", "output"),
    "dgrad": ("gradient", "weight", "dgrad"),
    "wgrad": ("activation", "gradient", "wgrad"),
}
TENSORS = ("activation", "weight", "gradient", "output", "dgrad", "wgrad")


@attrs.frozen
class Target:
    """One GEMM and tensor that a Transformer Engine feature acts on, with the options that apply to it.

    The dialect starts with one for the whole feature, and `spread` divides that by GEMM and by tensor.
    """

    source: Value
    options: dict[str, Value]
    gemm: str | None = None
    tensor: str | None = None

    def need(self, key: str) -> Value:
        if key not in self.options:
            at = f" for {self.tensor}" if self.tensor else ""
            raise self.source.error(f"this feature needs {key!r}{at}.")
        return self.options[key]

    def flag(self, key: str) -> bool:
        return key in self.options and self.options[key].flag()

    def spread(self, axis: str, known: Collection[str]) -> Iterator["Target"]:
        """One target for each ``gemm`` or ``tensor``, as `axis` says. Inner keys win."""
        options = dict(self.options)
        plain, struct = options.pop(f"{axis}s", None), options.pop(f"{axis}s_struct", None)
        # The more deeply nested one wins, such as a list within an item of gemms_struct.
        if plain and struct and len(plain.keys) > len(struct.keys):
            struct = None
        elif plain and struct and len(plain.keys) == len(struct.keys):
            plain.notice(f"'{axis}s' is ignored beside '{axis}s_struct', as in Transformer Engine.")
        given = struct or plain
        if given is None:
            raise self.source.error(f"this feature needs '{axis}s' or '{axis}s_struct'.")
        seen = set()
        for item in given.items():
            inner = item.fields() if struct else {axis: item}
            if axis not in inner:
                raise item.error(f"each item of '{axis}s_struct' needs '{axis}:'.")
            named = inner.pop(axis)
            name = named.text().lower()
            if name not in known:
                named.ignore(named.text(), axis, known)
            elif name in seen:
                named.notice(f"{name!r} comes twice. The first counts, as in Transformer Engine.")
            else:
                seen.add(name)
                gemm, tensor = (name, None) if axis == "gemm" else (self.gemm, name)
                yield Target(item if struct else self.source, options | inner, gemm, tensor)

    def schedule(self) -> dict[str, Any]:
        """This target's schedule, as the keys ``every``, ``start``, ``stop`` and ``windows`` of an entry."""
        options, keys = {key: value for key, value in self.options.items() if value.data is not None}, {}
        if "freq" in options:
            keys["every"] = options["freq"].number(1)
        if "start_end_list" in options and (pairs := options["start_end_list"].items()):
            for key in sorted({"start_step", "end_step"} & set(options)):
                # An item's own list is meant to replace what the feature has.
                if len(options[key].keys) >= len(options["start_end_list"].keys):
                    options[key].notice(
                        f"{key!r} is ignored beside 'start_end_list', as in Transformer Engine."
                    )
            return {**keys, "windows": [_window(pair) for pair in pairs]}
        if "start_step" in options:
            keys["start"] = max(options["start_step"].number(-1), 0)
        if "end_step" in options and options["end_step"].number(-1) != -1:
            keys["stop"] = options["end_step"].data
        return keys


def _window(pair: Value) -> list[int | None]:
    if len(pair.items()) != 2:
        raise pair.error(f"'start_end_list' takes pairs such as [[0, 20], [80, 100]], not {pair.data!r:.80}.")
    first, last = (item.number(-1) for item in pair.items())
    return [max(first, 0), None if last == -1 else last]
