"""The last stage of the demo: all its runs on one page."""

import click
import torch

import optap
from optap_plugins.cli.demo.stage import Demo
from optap_plugins.cli.report import FILE
from optap_plugins.report import report


def run(demo: Demo) -> None:
    """What happened in these runs?"""
    entry = {
        "use": "quant_stats",
        "formats": ["fp8_e4m3", "int8", "mxfp4"],
        "stats": ["underflows%", "sqnr_db"],
    }
    with optap.attach(demo.model, {"features": [entry]}, out=demo.folder / "formats") as tap, torch.no_grad():
        for batch in demo.batches(4):
            demo.model(batch)
            tap.step()
    page = report(demo.folder, title="demo")
    path = page.save(demo.folder / FILE)
    demo.say(f"One page has all {len(page.conclusions)} findings, with advice and charts.")
    click.echo(f"Open {click.style(click.format_filename(path), bold=True)} in a browser.")
    demo.hint("optap report DIR")
