"""Run folders with records written by hand, and an independent reader of a report's data."""

import base64
import gzip
import json
import re
import struct
from itertools import accumulate

from optap.features import RunFolder


def stat(address, step, tensor="activation", feature="stats", rank=None, **values):
    place = {"step": step, "feature": feature, "entry": 0, "address": address, "tensor": tensor}
    return {**place, **({} if rank is None else {"rank": rank}), "values": values}


def write_run(folder, records, operators=(), **options):
    records = list(records)
    with RunFolder.create(folder, **options) as run:
        run.add_operators(row if isinstance(row, dict) else {"address": row} for row in operators)
        run.write(max((record.get("step", 0) for record in records), default=0), records)
    return folder


def blob(html, name):
    return gzip.decompress(base64.b64decode(re.search(rf'id="data-{name}">([^<]*)', html)[1]))


def facts(html):
    return json.loads(blob(html, "facts"))


def points(html):
    """By tensor and statistic: the page's (address, variant, step, value)."""
    data, known, found = blob(html, "points"), facts(html), {}
    for table in json.loads(blob(html, "tables")):
        for column in table["columns"]:
            offset, count, fields = column["offset"], column["count"], []
            for width in column["widths"]:
                planes = data[offset : offset + count * width]
                fields.append([int.from_bytes(planes[i::count], "little") for i in range(count)])
                offset += count * width
            sums = [accumulate(-(n // 2) if n % 2 else n // 2 for n in field) for field in fields[:3]]
            values = [struct.unpack(">d", struct.pack(">II", half, 0))[0] for half in fields[3]]
            found.setdefault((table["tensor"], column["name"]), []).extend(
                (known["operators"][operator][1], known["variants"][variant], step, value)
                for operator, variant, step, value in zip(*sums, values, strict=True)
            )
    return found
