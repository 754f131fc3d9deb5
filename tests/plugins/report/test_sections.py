"""Section plugins in a report, and the suite that checks them."""

import copy
import math
from typing import ClassVar

import markupsafe
import pytest
import torch

import optap
from optap import Finding
from optap_plugins import testing
from optap_plugins.analysis import compare, diff, find_nan, tune
from optap_plugins.report import Chart, Operator, Section, Series, Table, Text, report
from report_runs import facts, points, stat, write_run

A = "fc/linear/0"


class Totals:
    """A sound section, which the faulty ones below change."""

    features = ("mine",)

    def __init__(self):
        self.numbers = []

    def add(self, record):
        if "x" not in record["values"]:
            return False
        self.numbers.append(record["values"]["x"])

    def findings(self):
        return [Finding("total", f"The total is {sum(self.numbers):g}.", address=A)]

    def section(self):
        return Section("Totals", [Table(["operator", "x"], [[Operator(A), x] for x in self.numbers])])


def my_run(folder):
    return write_run(folder, [stat(A, 0, feature="mine", x=1.5), stat(A, 1, feature="mine", x=2.0)])


def showing(*blocks):
    return type("Showing", (Totals,), {"section": lambda self: Section("Mine", list(blocks))})


def test_each_run_gets_its_own_instance_and_the_records_of_its_features(register, tmp_path):
    register("report_sections", totals=Totals)
    my_run(tmp_path / "a")
    write_run(tmp_path / "b", [stat(A, 0, feature="mine", x=7.0), stat(A, 0, feature="other", x=100.0)])
    page = report(tmp_path)
    assert page.findings == [f"{A}: The total is 3.5. Run: a.", f"{A}: The total is 7. Run: b."]
    assert page.html.count('data-section="totals"') == 2


def test_installing_a_section_changes_no_report_of_other_features(register, tmp_path):
    write_run(tmp_path, [stat(A, 0, amax=1.0)])
    before = report(tmp_path).html
    register("report_sections", totals=Totals)
    assert report(tmp_path).html == before


@pytest.mark.parametrize("hides", [False, True])
def test_a_section_may_keep_its_records_out_of_the_heat_map(register, tmp_path, hides):
    register("report_sections", totals=type("Hiding", (Totals,), {"hides_records": hides}))
    assert list(points(report(my_run(tmp_path)).html)) == ([] if hides else [("activation", "x")])


@pytest.mark.parametrize("method", ["__init__", "open", "add", "derive", "findings", "section"])
def test_a_section_that_raises_is_a_finding_and_stops_no_other(register, tmp_path, method):
    register("report_sections", broken=type("Broken", (Totals,), {method: lambda *_: 1 / 0}), totals=Totals)
    with pytest.warns(optap.OptapWarning, match="'broken' failed .*ZeroDivisionError"):
        page = report(my_run(tmp_path))
    assert [one.kind for one in page.conclusions][-2:] == ["failed_section", "total"]


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("text", "must be a Text, a Table or a Chart"),
        (Table(["a", "b"], [[1]]), "must have 2 cells"),
        (Chart(x=[0, 1], series=[Series("s", [1.0])]), "one for each x"),
        (Chart(x=[math.nan], series=[]), "must be a finite number"),
        (Chart(x=[0], series=[Series("s", [1.0], style="bars")]), "Series.style must be one of"),
    ],
)
def test_a_block_that_cannot_be_shown_is_named(register, tmp_path, block, message):
    register("report_sections", mine=showing(block))
    with pytest.warns(optap.OptapWarning, match=message):
        report(my_run(tmp_path))


@pytest.mark.parametrize("text", ['<b id="bold">', markupsafe.Markup('<b id="bold">')])
def test_a_sections_text_stays_text(register, tmp_path, text):
    chart = Chart(x=[0], series=[Series(text, [1.0])], title=text, caption=text)
    register("report_sections", mine=showing(Text(text, text), Table([text], [[text]], caption=text), chart))
    html = report(my_run(tmp_path)).html
    assert ('<b id="bold">' in html, html.count("&lt;b id=")) == (False, 7)
    assert facts(html)["sections"][0]["charts"][0]["series"][0]["name"] == text


class Shared(Totals):
    numbers: ClassVar = []

    def __init__(self):
        pass


class Changing(Totals):
    def add(self, record):
        self.numbers.append(record["values"].pop("x", 0))


class Trusting(Totals):
    def add(self, record):
        self.numbers.append(record["values"]["x"])


class NeedsTwo(Totals):
    def findings(self):
        return [Finding("second", f"The second is {self.numbers[1]}.")] if self.numbers else []


class Misnamed(Totals):
    features = ("mien",)


class TakesTheRun(Totals):
    def findings(self, run):
        return []


@pytest.mark.parametrize(
    ("section", "check"),
    [
        (Shared, "test_two_reports_of_one_run_are_the_same"),
        (Changing, "test_records_stay_as_they_are"),
        (Trusting, "test_records_of_another_form_do_not_fail_it"),
        (NeedsTwo, "test_a_run_that_was_cut_short_does_not_fail_it"),
        (Misnamed, "test_it_shows_something_of_the_sample_run"),
        (TakesTheRun, "test_it_has_the_methods_of_a_section"),
    ],
)
def test_the_suite_fails_a_faulty_section_and_passes_its_sound_twin(register, section, check):
    def suite(name):
        members = {"name": name, "write_run": lambda self, folder: my_run(folder)}
        return type("Suite", (testing.ReportSectionSuite,), members)()

    register("report_sections", faulty=section, sound=Totals)
    getattr(suite("sound"), check)()
    with pytest.raises(AssertionError):
        getattr(suite("faulty"), check)()


def test_the_suite_does_not_take_a_built_ins_finding_for_that_of_a_silent_section(register):
    class Suite(testing.ReportSectionSuite):
        name = "silent"

        def write_run(self, folder):
            write_run(folder, [stat(A, 0, amax=1.0)])

    register("report_sections", silent=type("Silent", (), {"features": ("stats",), "findings": lambda _: []}))
    with pytest.raises(AssertionError, match="no finding and no card"):
        Suite().test_it_shows_something_of_the_sample_run()


class BuiltIn(testing.ReportSectionSuite):
    __test__ = False

    def write_run(self, folder):
        torch.manual_seed(0)
        self.analyse(
            torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2)), torch.randn(4, 8), folder
        )


def tapped(entry, model, example, folder):
    with optap.attach(model, {"features": [entry]}, out=folder):
        model(example)


def trained(entry, model, example, folder):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with optap.attach(model, {"features": [entry]}, out=folder) as tap:
        for _ in range(3):
            optimizer.zero_grad()
            model(example).square().mean().backward()
            optimizer.step()
            tap.step()


def diffed(model, example, folder):
    runs = [folder.with_name(f"{folder.name}-{name}") for name in "ab"]
    for scale, run in enumerate(runs, start=1):
        trained({"use": "record"}, copy.deepcopy(model), scale * example, run)
    diff(*runs).save(folder)


ANALYSES = {
    "record": lambda *args: trained({"use": "record"}, *args),
    "diff": diffed,
    "doctor": lambda *args: trained({"use": "doctor"}, *args),
    "training": lambda *args: trained({"use": "training"}, *args),
    "nonfinite": lambda model, x, out: find_nan(model, x.log(), out=out),
    "compare": lambda model, x, out: compare(model, copy.deepcopy(model).bfloat16(), x, out=out),
    "tune": lambda model, x, out: tune(model, [x], format="int4", max_error=0.1, out=out),
    "quant_stats": lambda *args: tapped({"use": "quant_stats", "formats": ["int4"]}, *args),
    "stats": lambda *args: tapped({"use": "stats", "stats": "amax"}, *args),
}
for _name, _analyse in ANALYSES.items():
    _members = {"__test__": True, "name": _name, "analyse": staticmethod(_analyse)}
    globals()[f"Test_{_name}"] = type(_name, (BuiltIn,), _members)


def test_no_built_in_is_left_out():
    ours = (row for row in optap.plugins.status() if row.distribution == "optap")
    assert {row.name for row in ours if row.kind == "report_section"} == set(ANALYSES)


@pytest.mark.parametrize("shows", [False, True])
def test_a_derived_number_is_narrowed_like_a_recorded_one_and_on_the_page_if_shown(register, tmp_path, shows):
    class Doubling:
        features = ("mine",)

        def open(self, run):
            self.run = run

        def derive(self, record):
            return {"twice": 2 * record["values"]["x"]}

        def findings(self):
            [column] = self.run.derived_columns("mine")
            if shows:
                column.show()
            return [Finding("twice", str(column.points["value"].tolist()))]

    register("report_sections", doubling=Doubling)
    page = report(my_run(tmp_path), start=1)
    assert page.findings == ["[4.0]"]
    assert points(page.html).get(("activation", "twice")) == ([(A, "", 1, 4)] if shows else None)
