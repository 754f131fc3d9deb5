"""The page in headless Chromium. Loading one is slow, so the tests of a run share it."""

import contextlib
import copy
import math
import shutil

import pytest
import torch
from torch import nn

import optap
from optap_plugins.analysis import compare, find_nan, tune
from optap_plugins.report import Chart, Mark, Operator, OperatorNote, Section, Series, Table, report
from report_runs import stat, write_run

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")]

UP, DOWN, HEAD = "net.0.up/linear/0", "net.0.down/linear/0", "head/linear/0"
MARKUP = '<b id="bold">&amp;\'{{x}}<img src=x><!--<script>'


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        with contextlib.closing(driver.chromium.launch(executable_path=CHROMIUM)) as launched:
            yield launched


@contextlib.contextmanager
def opened(browser, path):
    """Fails at the end if the page made a request, broke its own policy or raised."""
    with browser.new_context(offline=True, viewport={"width": 1300, "height": 2400}) as context:
        page, events = context.new_page(), []
        page.set_default_timeout(60_000)
        page.on("request", lambda it: it.url.startswith(("data:", "blob:")) or events.append(it.url))
        page.on("console", lambda it: it.type == "error" and events.append(it.text))
        page.on("pageerror", lambda it: events.append(it.stack))
        page.goto(path.as_uri())
        frame = page.frames[-1]
        assert frame.wait_for_selector("body[data-state]").get_attribute("data-state") == "ready"
        yield frame
    assert events == [path.as_uri()]


def traces(page, chart):
    return page.eval_on_selector(chart, "chart => chart.data")


def rows(page):
    return page.eval_on_selector_all(
        "#tree tbody tr", "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )


def search(page, text):
    page.fill("#tree-card .search", text)


def choose(page, address):
    search(page, address)
    page.click("#tree tbody tr")
    search(page, "")


def heat_map_at(page, x, y):
    """The place on the screen of a point between the heat map's corners, from 0 to 1."""
    area = page.locator("#heatmap .nsewdrag")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    return box["x"] + x * box["width"], box["y"] + y * box["height"]


class TestStatistics:
    @pytest.fixture(scope="class")
    @classmethod
    def loaded(cls, browser, tmp_path_factory):
        amax = {UP: [1.0, 2.0, 4.0], DOWN: [8.0, 64.0, 16.0], HEAD: [3.0, 5.0, math.nan]}
        histogram = {"-30": 10, "-13": 20, "0": 69, "17": 1}
        records = [stat(a, 10 * n, amax=amax[a][n], mean=-amax[a][n] / 2) for n in range(3) for a in amax]
        records += [stat(DOWN, 0, "weight", amax=229376.0, histogram=histogram)]
        records += [stat(UP, n, "gradient", rank=r, std=r + n / 4) for n in range(2) for r in range(2)]
        records += [stat(HEAD, 0, "output", feature="dump", file="dumps/head.safetensors")]
        operators = [{"address": address, "source": f"net.py:{n}"} for n, address in enumerate(amax, 1)]
        folder = write_run(tmp_path_factory.mktemp("run"), records, operators)
        with opened(browser, report(folder).save(folder / "page.html")) as page:
            yield page

    @pytest.fixture
    def page(self, loaded):
        search(loaded, "")
        loaded.click("#findings a >> nth=0")
        return loaded

    def test_a_finding_leads_to_its_operator_and_source_line(self, page):
        assert (
            page.inner_text(".finding .words") == f"NaN first shows at step 20, in the activation of {HEAD}."
        )
        assert (page.inner_text("#operator-name"), page.inner_text("#operator-source")) == (HEAD, "net.py:3")
        line, lost = traces(page, "#curves .current .js-plotly-plot")
        assert (line["x"], line["y"], lost["x"]) == ([0, 10, 20], [3, 5, None], [20])

    def test_the_heat_map_shows_any_statistic_in_call_order_and_marks_nan(self, page):
        values, lost = traces(page, "#heatmap")
        assert values["z"] == [[1, 2, 4], [8, 64, 16], [3, 5, None]]
        assert lost["z"] == [[None] * 3, [None] * 3, [None, None, 1]]
        assert page.locator("#heatmap .ytick text").all_text_contents() == [UP, DOWN, HEAD]
        assert page.locator("#heatmap .xtick text").all_text_contents() == ["0", "10", "20"]
        page.select_option("#column", "mean")
        assert traces(page, "#heatmap")[0]["z"][1] == [-4, -32, -8]
        page.select_option("#colour", "change")
        assert traces(page, "#heatmap")[0]["z"][1] == [-1, 2, 0]  # log2 of the ratio to the median
        page.select_option("#colour", "value")

    def test_a_cell_tells_its_value_and_opens_its_operator(self, page):
        page.page.mouse.move(*heat_map_at(page, 0.5, 0.5))
        assert page.wait_for_selector("#tooltip").inner_text() == f"{DOWN}\nstep 10: amax = 64"
        page.page.mouse.click(*heat_map_at(page, 0.5, 0.5))
        page.wait_for_selector(f"#operator-name:text-is('{DOWN}')")

    def test_the_tree_sums_up_folds_and_sorts(self, page):
        assert rows(page) == [
            ["net.0", "64", "", "16"],
            ["up/linear/0", "4", "20", "4"],
            ["down/linear/0", "64", "10", "16"],
            [HEAD, "NaN", "20", "NaN"],
        ]
        page.click("#tree tbody tr")
        assert [row[0] for row in rows(page)] == ["net.0", HEAD]
        page.page.keyboard.press("Enter")
        for order in ([HEAD, DOWN, UP], [UP, DOWN, HEAD]):
            page.click("#tree th >> text=peak amax")
            assert [row[0] for row in rows(page)] == order
        page.click("#tree th >> text=operator")
        assert len(rows(page)) == 4

    def test_a_search_takes_words_globs_and_regular_expressions(self, page):
        expected = {
            "DOWN net": [DOWN],
            "net.*/linear": [UP, DOWN],
            "re:^h|up": [UP, HEAD],
            "re:(": [],
            "[": [],
        }
        for query, found in expected.items():
            search(page, query)
            assert [row[0] for row in rows(page)] == found
        assert "No operator" in page.inner_text("#heatmap-caption")
        search(page, "down")
        assert traces(page, "#heatmap")[0]["z"] == [[8, 64, 16]]

    def test_the_histogram_counts_what_a_format_loses(self, page):
        choose(page, DOWN)
        page.click("#operator-tabs >> text=weight")
        page.select_option("#format", "fp16")  # from 2^-24 to 65504
        assert "10% of the 100 non-zero elements round to zero, and 1% are too large" in page.inner_text(
            "#histogram-caption"
        )
        page.select_option("#format", "fp8_e4m3")  # the scale is 229376 / 448 = 2^9, so zero is below 2^-1
        assert "one scale for the tensor, 30% of the 100" in page.inner_text("#histogram-caption")
        page.select_option("#format", "mxfp8_e5m2")  # 229376 / 57344 = 2^2, so zero is below 2^-15
        assert "one scale for the tensor, 10% of the 100" in page.inner_text("#histogram-caption")
        [bars] = traces(page, "#histogram")
        drawn = {x - 0.5: y for x, y in zip(bars["x"], bars["y"], strict=True) if y}
        assert drawn == {-30: 10, -13: 20, 0: 69, 17: 1}

    def test_each_rank_has_its_curve_and_text_values_show(self, page):
        page.click("#operator-tabs >> text=output")
        assert "dumps/head.safetensors at step 0" in page.inner_text("#operator-values")
        choose(page, UP)
        page.click("#operator-tabs >> text=gradient")
        lines = traces(page, "#curves .current .js-plotly-plot")
        assert {line["name"]: line["y"] for line in lines} == {"rank 0": [0, 0.25], "rank 1": [1, 1.25]}
        assert traces(page, "#heatmap")[0]["z"] == [[1, 1.25]]


class TestAnalysesOfAModelWithMarkupInItsNames:
    @pytest.fixture(scope="class")
    @classmethod
    def shown(cls, browser, tmp_path_factory):
        torch.manual_seed(0)
        folder, example = tmp_path_factory.mktemp("runs"), torch.randn(32, 16)
        model = nn.Sequential()
        for name in ("first", MARKUP, "last"):
            model.add_module(name, nn.Linear(16, 16))
        with optap.attach(model, {"features": [{"use": "stats"}]}, out=folder / "<i>stats") as tap:
            model(example)
            tap.step()
        spoiled = copy.deepcopy(model)
        with torch.no_grad():
            spoiled[1].weight[0] *= 1000
            spoiled[2].weight[:, 0] = 0
        compared = compare(model, spoiled, example, out=folder / "compare")
        plan = tune(spoiled, [example], format="int8", tensors="weight", max_error=0.05, out=folder / "tune")
        find_nan(spoiled.half(), example.half() * 1000, out=folder / "nan")
        write_run(folder / "other", [stat(f"{MARKUP}\ud800/add/0", 0, MARKUP, MARKUP, **{MARKUP: MARKUP})])
        page = report(folder, title=f"</title>{MARKUP}")
        with opened(browser, page.save(folder / "page.html")) as frame:
            yield frame, compared, plan

    def test_names_stay_text_in_findings_tables_charts_and_tooltips(self, shown):
        page, address = shown[0], f"{MARKUP}/linear/0"
        assert page.title().startswith(f"</title>{MARKUP}")
        assert page.locator("#findings a").all_text_contents()[:3] == [address] * 3
        page.click("#findings a >> nth=0")
        assert page.inner_text("#operator-name") == address
        assert set(page.locator("#operator-facts dt").all_text_contents()) == {"compare", "nonfinite", "tune"}
        assert address in [row[0] for row in rows(page)]
        assert page.locator("#heatmap .ytick text").all_text_contents()[1].endswith(address[-47:])
        assert page.text_content("[data-section=compare] .annotation-text") == f"culprit: {address}"
        page.page.mouse.move(*heat_map_at(page, 0.5, 0.5))
        assert page.wait_for_selector("#tooltip").inner_text().startswith(f"{address}\n")
        choose(page, "add/0")
        assert page.inner_text("#operator-values dt") == MARKUP
        assert page.locator("#bold, img, i, svg a").count() == 0

    def test_compare_shows_own_and_accumulated_error_along_the_model(self, shown):
        page, compared, _ = shown
        lines = {trace["name"]: trace for trace in traces(page, "[data-section=compare] .chart")}
        for name, field in (("own error", "own"), ("accumulated error", "error")):
            errors = {n: getattr(row, field).rel_l2 for n, row in enumerate(compared.rows)}
            drawn = dict(zip(lines[name]["x"], lines[name]["y"], strict=True))
            assert drawn == pytest.approx({n: error for n, error in errors.items() if error}, rel=1e-5)
        assert lines["suspect"]["x"] == [1, 2]

    def test_tune_shows_its_ranking_and_quality_against_cost(self, shown):
        page, _, plan = shown
        assert page.locator("[data-section=tune] a").all_text_contents() == [
            address for address, _ in plan.ranking
        ]
        assert page.locator("[data-section=tune] tr.fine a").all_text_contents() == [f"{MARKUP}/linear/0"]
        lines = {trace["name"]: trace for trace in traces(page, "[data-section=tune] .chart")}
        assert lines["the plan"]["y"] == [pytest.approx(plan.value, rel=1e-5)]
        assert lines["measured"]["y"][0] == pytest.approx(plan.untuned, rel=1e-5)
        assert lines["budget"]["y"] == [0.05, 0.05]


def test_a_spike_among_more_operators_than_pixels_shows_in_a_notebook_and_zooms(browser, tmp_path):
    addresses = [f"layers.{n}/linear/0" for n in range(1000)]
    records = [
        stat(address, step, x=50.0 if (n, step) == (503, 2) else 1.0)
        for step in range(4)
        for n, address in enumerate(addresses)
    ]
    cell = report(write_run(tmp_path, records, addresses))._repr_html_()
    (tmp_path / "notebook.html").write_text(f"<meta charset='utf-8'>{cell}", encoding="utf-8")
    with opened(browser, tmp_path / "notebook.html") as page:
        cells = traces(page, "#heatmap")[0]["z"]
        assert len(cells) == 200
        assert [row for row in cells if row != [1] * 4] == [[1, 1, 50, 1]]
        assert addresses[503] in page.locator("#heatmap .ytick text").all_text_contents()
        mouse = page.page.mouse
        mouse.move(*heat_map_at(page, 0.3, 0.45))
        mouse.down()
        mouse.move(*heat_map_at(page, 0.7, 0.55), steps=3)
        mouse.up()
        page.wait_for_selector("#heatmap-caption:not(:has-text('peak of'))")
        cells = traces(page, "#heatmap")[0]["z"]
        assert 90 < len(cells) < 110
        assert [row for row in cells if row != [1] * 2] == [[1, 50]]
        page.click("#unzoom")
        page.wait_for_selector("#heatmap-caption:has-text('peak of 5 operators')")


def test_a_run_without_records_still_opens(browser, tmp_path):
    with pytest.warns(optap.OptapWarning, match="no records"):
        path = report(write_run(tmp_path, [])).save(tmp_path / "page.html")
    with opened(browser, path) as page:
        assert "There are no records" in page.inner_text("#findings")


def test_a_plugins_section_is_drawn_and_linked_and_its_text_stays_text(browser, register, tmp_path):
    class Mine:
        def findings(self):
            return [optap.Finding("odd", MARKUP, title=MARKUP, advice=MARKUP, address=DOWN)]

        def section(self):
            series = [Series(MARKUP, [1.0, 4.0]), Series("limit", 3.0)]
            chart = Chart(x=[0, 1], series=series, x_title=MARKUP, y_title=MARKUP, marks=[Mark(1, MARKUP)])
            blocks = [Table([MARKUP], [[Operator(UP)]]), chart]
            return Section(MARKUP, blocks, notes=[OperatorNote(Operator(UP), MARKUP, 0.25)], column=MARKUP)

    register("report_sections", mine=Mine)
    write_run(tmp_path, [stat(address, 0, feature="mine", x=1.0) for address in (UP, DOWN)])
    with opened(browser, report(tmp_path).save(tmp_path / "page.html")) as page:
        page.click("#findings a")
        assert page.inner_text("#operator-name") == DOWN
        page.click("[data-section=mine] td a")
        assert (page.inner_text("#operator-name"), page.text_content("#operator-facts dd")) == (UP, MARKUP)
        assert [line["y"] for line in traces(page, "[data-section=mine] .chart")] == [[1, 4], [3, 3]]
        for part in (".annotation-text", ".xtitle", ".ytitle", ".legendtext"):
            assert page.text_content(f"[data-section=mine] {part}") == MARKUP
        assert page.locator("#bold, img, svg a").count() == 0
