"""The page as a tool, in Chromium and in Firefox. One page with several runs serves most of the tests."""

import itertools
import math
import re

import pytest
import torch
from torch import nn

import optap
from browsers import launched
from optap.features import RunFolder
from optap_plugins.analysis import find_nan, tune
from optap_plugins.report import report
from report_runs import stat, write_run

pytestmark = pytest.mark.slow

LAYERS = [f"net.{n}.fc/linear/0" for n in range(6)]
STEPS = range(10)
SPIKE = LAYERS[4]
RANKED = 40
AREA = "#heatmap .nsewdrag"


def amax(layer, step):
    return 900.5 if (layer, step) == (4, 7) else layer + 1 + step / 16


class Net(nn.Module):
    """It has the operators of `LAYERS`, and overflows in the second."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*(nn.Sequential() for _ in LAYERS))
        for block in self.net:
            block.add_module("fc", nn.Linear(2, 2))
        nn.init.constant_(self.net[0].fc.weight, 1)
        nn.init.constant_(self.net[1].fc.weight, 6e4)

    def forward(self, x):
        return self.net(x)


def write_runs(folder):
    records = [
        stat(address, step, amax=amax(n, step), std=(step + 1) / (n + 1), histogram={"0": step + 1})
        for step in STEPS
        for n, address in enumerate(LAYERS)
    ]
    write_run(folder / "healthy", records, LAYERS)
    write_run(folder / "plain", [stat(LAYERS[0], step, amax=0.5) for step in range(2)], LAYERS)
    with RunFolder.create(folder / "cut") as run:
        for step in range(3):
            run.write(step, [stat(LAYERS[0], step, amax=0.5)])
    records = folder / "cut" / "records.jsonl"
    records.write_bytes(records.read_bytes().splitlines(keepends=True)[0])
    torch.manual_seed(0)
    find_nan(Net().half(), torch.full((2,), 9.0).half(), out=folder / "overflow")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    write_runs(folder := tmp_path_factory.mktemp("runs"))
    return report(folder).save(folder / "page.html")


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.long)])
def browser(request, tmp_path_factory):
    with launched(request.param, tmp_path_factory.mktemp("profile")) as one:
        yield one


def show(browser, path, fragment=""):
    """Loading is slow, so a page that is open already only gets another fragment."""
    if browser.js("location.href").partition("#")[0] != path.as_uri():
        browser.open(path, fragment)
    else:
        browser.js(f"(document.activeElement.blur(), location.hash = {fragment or '#findings'!r})")
    return browser


@pytest.fixture
def page(browser, path):
    yield show(browser, path)
    assert browser.js("window.errors") == []


def rows(page):
    return page.each("#tree tbody tr", "[...it.cells].map((cell) => cell.textContent)")


def heat(page):
    return [page.each(f"#heatmap .{axis}tick text") for axis in "xy"]


def curve(page):
    return page.on("#curves .current .js-plotly-plot", "it.data[0].x")


def snapshot(page):
    """All that a reader has chosen, as the page shows it."""
    return {
        "controls": page.each("select, input", "it.type === 'checkbox' ? it.checked : it.value"),
        "heat map": heat(page),
        "rows": [page.each("#tree th", "it.getAttribute('aria-sort')"), *rows(page)],
        "panel": [page.text(f"#{name}") for name in ("operator-name", "operator-scope", "histogram-caption")],
    }


def drag(page, area, start, end):
    page.drag(page.place(area, *start), page.place(area, *end))


def select_a_part(page):
    """Steps 2 to 5 of the operators 1 to 3."""
    drag(page, AREA, (0.22, 0.2), (0.58, 0.64))
    page.wait("location.hash.includes('steps=')")


class TestTheViewLivesInTheUrl:
    def test_reload_back_and_a_copied_link_keep_it(self, page, path):
        views = [snapshot(page)]
        for change in (
            lambda: page.select("#column", "std"),
            lambda: select_a_part(page),
            lambda: page.click("#tree tbody tr"),
            lambda: page.select("#format", "fp16"),
            lambda: (page.focus("#snapshot"), page.press("Home", "ArrowRight")),
            lambda: page.click("#tree th:nth-child(2) button"),
            lambda: page.select("#colour", "change in each row"),
            lambda: (page.focus(".search"), page.press(*"re:[23]")),
        ):
            change()
            views.append(snapshot(page))
            assert views[-1] != views[-2]
        link = page.js("location.hash")
        page.reload()
        assert snapshot(page) == views[-1]
        for earlier in reversed(views[:-1]):
            page.history(-1)
            assert snapshot(page) == earlier
        page.history(1)
        assert snapshot(page) == views[1]
        page.open(path, link)
        assert (snapshot(page), page.text("#link-notice")) == (views[-1], "")

    def test_a_links_own_address_leads_where_a_click_does(self, page):
        page.focus("[data-step='7']")
        address = page.on("[data-step='7']", "it.getAttribute('href')")
        page.press("Enter")
        assert page.js("location.hash") == address

    def test_what_a_link_asks_for_in_vain_is_told(self, page, path):
        show(
            page, path, "#statistic=std&operator=gone/linear/0&steps=x&zoom0.0=1_0&folds=9999&tensor=%3Cb%3E"
        )
        notice = page.text("#link-notice")
        assert all(part in notice for part in ("operator=gone/linear/0", "steps=x", "zoom0.0", "tensor=<b>"))
        assert (page.on("#column", "it.value"), len(heat(page)[1])) == ("std", 6)


class TestOneSelection:
    def test_it_holds_in_the_heat_map_the_table_and_the_panel_and_for_another_statistic(self, page):
        select_a_part(page)
        assert "not among the selected" in page.text("#operator-scope")
        page.click("#tree tbody tr")
        peaks = {"amax": ["2.313", "3.313", "4.313"], "std": ["3", "2", "1.5"]}
        for statistic, expected in peaks.items():
            page.select("#column", statistic)
            assert heat(page) == [["2", "3", "4", "5"], LAYERS[1:4]]
            assert [row[:3] for row in rows(page)] == [
                [*pair, "5"] for pair in zip(LAYERS[1:4], expected, strict=True)
            ]
            assert (curve(page), page.text("#snapshot-label")) == ([2, 3, 4, 5], "step 5")
        page.click("#unzoom")
        assert (len(heat(page)[0]), len(heat(page)[1]), curve(page)) == (10, 6, list(STEPS))

    def test_a_drag_on_a_curve_selects_steps_for_all(self, page):
        drag(page, "#curves .current .nsewdrag", (0.6, 0.5), (0.9, 0.5))
        page.wait("location.hash.includes('steps=')")
        assert (heat(page)[0], curve(page)) == (["6", "7", "8"], [6, 7, 8])

    def test_a_finding_outside_it_still_leads_to_its_step(self, page):
        select_a_part(page)
        page.click("[data-step='7']")
        assert (page.text("#operator-name"), page.text("#snapshot-label")) == (SPIKE, "step 7")
        assert page.text("#unzoom") == ""

    def test_steps_without_records_say_so(self, page, path):
        show(page, path, "#steps=50-60")
        assert "not recorded in the selected steps" in page.text("#heatmap-caption")

    def test_a_bad_search_says_so_and_a_good_one_does_not(self, page):
        page.focus("#tree-card .search")
        page.press(*"re:(4")
        assert "not a valid regular expression" in page.text("#tree-card .search-error")
        assert page.on("#tree-card .search", "it.getAttribute('aria-invalid')") == "true"
        page.press(")")
        assert (page.text("#tree-card .search-error"), heat(page)[1]) == ("", [SPIKE])


class TestTheKeyboard:
    def test_focus_follows_links(self, page):
        page.focus("[data-step='7']")
        page.press("Enter")
        assert (page.focused("#operator-name"), page.text("#operator-name")) == (True, SPIKE)
        page.press("Tab", "Enter")
        assert page.focused("#operator-tabs button")
        page.focus("nav a:last-child")
        page.press("Enter", "Tab")
        assert page.focused("#runs summary")

    def test_the_table_is_one_tab_stop_and_its_arrows_reach_rows_folds_and_headings(self, page):
        page.focus("#tree-card .search")
        page.press("Tab")
        assert page.focused("#tree tr[aria-selected=true]")
        page.press("ArrowUp", "Enter")
        assert (page.text("#operator-name"), page.focused("#tree tr[aria-selected=true]")) == (
            LAYERS[3],
            True,
        )
        page.press("Tab")
        assert page.focused("#operator *")
        page.press("Shift+Tab", "ArrowLeft", "ArrowLeft")
        assert [row[0] for row in rows(page)] == ["net"]
        page.press("ArrowUp", "ArrowRight", "Enter")
        assert [row[0] for row in rows(page)][:2] == [SPIKE, LAYERS[5]]
        page.press("Shift+Tab")
        assert page.focused("#tree-card .search")

    def test_the_heat_map_is_read_selected_from_and_opened(self, page):
        page.focus("#last-step")
        page.press("Tab", "Home", "PageUp", "ArrowDown", "ArrowRight", "ArrowRight")
        assert page.text("#tooltip") == f"{LAYERS[1]}\nstep 2: amax = 2.125"
        left, top = page.on("#cursor", "[it.getBoundingClientRect().left, it.getBoundingClientRect().top]")
        area = page.on(AREA, "it.getBoundingClientRect().toJSON()")
        assert (left, top) == pytest.approx(
            (area["x"] + area["width"] / 5, area["y"] + area["height"] / 6), abs=2
        )
        page.press("Shift+ArrowRight", "Shift+ArrowDown", "Enter")
        assert heat(page) == [["2", "3"], LAYERS[1:3]]
        page.press("Escape")
        assert len(heat(page)[1]) == 6
        page.press("PageDown", "End", "Enter")
        assert (page.text("#operator-name"), page.text("#snapshot-label")) == (LAYERS[5], "step 9")
        assert page.focused("#operator-name")

    def test_steps_are_typed_and_a_curve_is_read(self, page):
        page.focus("#first-step")
        page.press("6", "Tab", "8", "Enter")
        assert heat(page)[0] == ["6", "7", "8"]
        page.focus("#curves .current .js-plotly-plot")
        page.press("ArrowRight")
        assert page.text("#tooltip") == "amax = 900.5\nstep 7"
        page.press("Escape")
        assert (curve(page), page.focused("#curves .current *")) == (list(STEPS), True)


class TestSeveralRuns:
    def test_findings_and_charts_say_whose_they_are(self, page):
        assert page.each(".finding .tag")[:3] == ["run: overflow", "run: cut", "run: healthy"]
        assert page.text("#statistics-run") == "run: healthy"
        assert "There are no statistics of overflow." in page.text("#other-runs")
        assert set(page.each("#tree th small")) == {"healthy"}
        assert page.text("#operator-scope").startswith("run: healthy")
        page.select("#run", "plain")
        assert (page.text("#statistics-run"), heat(page)[1]) == ("run: plain", LAYERS[:1])

    def test_the_charts_of_a_run_name_the_steps_that_it_has_lost(self, page):
        assert page.text("#gaps") == ""
        page.select("#run", "cut")
        assert page.text("#gaps").endswith("lack what was lost of steps 1 and 2.")

    def test_an_overflow_leads_to_no_healthy_runs_curves(self, page):
        page.click(".finding.fault a")
        assert page.text("#operator-name") == LAYERS[1]
        assert page.text("#operator-scope").startswith("The run overflow has no statistics")
        assert (page.text("#curves"), page.text("#histogram")) == ("", "")
        assert page.text("#operator-facts dd").startswith("run: overflow")
        page.click("#operator-tabs button")
        assert (page.text("#operator-scope")[:12], curve(page)) == ("run: healthy", list(STEPS))

    def test_a_run_without_histograms_says_how_to_get_them(self, page):
        assert "stats: [amax, histogram]" not in page.text("#histogram-caption")
        page.select("#run", "plain")
        assert "This run recorded no histograms" in page.text("#histogram-caption")
        assert "stats: [amax, histogram]" in page.text("#histogram-caption")


def luminance(colour):
    """As WCAG defines it."""
    parts = [int(colour[i : i + 2], 16) / 255 for i in (1, 3, 5)]
    linear = [part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts]
    return sum(weight * part for weight, part in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


@pytest.mark.parametrize(("is_dark", "card"), [(True, "#191e28"), (False, "#ffffff")])
def test_the_largest_values_stand_out_most_from_the_card(page, is_dark, card):
    def contrasts():
        scale = page.on("#heatmap", "it.data[0].colorscale")
        pairs = [sorted([luminance(colour) + 0.05, luminance(card) + 0.05]) for _, colour in scale]
        return [light / dark for dark, light in pairs]

    page.set_dark(is_dark)
    page.wait(f"heatmap.layout.font.color === '{'#9aa4b5' if is_dark else '#5d6778'}'")
    rising = contrasts()
    assert (rising, page.on("#heatmap", "it.data[0].reversescale")) == (sorted(rising), False)
    page.select("#colour", "change in each row")
    signed = contrasts()
    assert signed[0] > signed[1] > signed[2] < signed[3] < signed[4]
    assert min(rising[-1], signed[0], signed[-1]) > 4.5


class TestMagnitudes:
    @pytest.fixture(scope="class")
    @classmethod
    def path(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("magnitudes")
        tensors = {"sound": [1.5, 3.5], "infinite": [1.5, math.inf, -math.inf], "nan": [1.5, math.nan]}
        for name, stats in {"full": ["amax", "histogram"], "bare": ["histogram"]}.items():
            model = nn.ModuleDict({key: nn.Tanh() for key in tensors})
            model.forward = lambda model=model: [model[key](torch.tensor(x)) for key, x in tensors.items()]
            with optap.attach(model, {"features": [{"use": "stats", "stats": stats}]}, out=folder / name):
                model()
        old = [stat("infinite/tanh/0", 0, amax=math.inf, histogram={"0": 1})]
        write_run(folder / "old", [*old, stat("sound/tanh/0", 0, histogram={"0": 1})])
        peaks = {"amax": 13, "std": 27}
        long = [
            stat(
                "a/tanh/0",
                step,
                histogram={"0": 1},
                **{name: 1.25 + (step == at) / 2 for name, at in peaks.items()},
            )
            for step in range(40)
        ]
        write_run(folder / "long", long)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("optap_plugins.report.histograms._MOST_BETWEEN", 3)
            return report(folder).save(folder / "page.html")

    @pytest.mark.parametrize(
        ("run", "name", "words"),
        [
            ("full", "sound", "2 non-zero elements round to zero, and none are too large."),
            ("bare", "sound", "2 non-zero elements round to zero, and none are too large."),
            ("full", "infinite", "round to zero. It holds 2 infinite elements, too large for any format"),
            ("bare", "infinite", "round to zero. It holds 2 infinite elements, too large for any format"),
            ("old", "infinite", "round to zero. It holds infinite elements, too large for any format"),
            ("bare", "nan", "finite non-zero element round to zero, and none are too large. It holds 1 NaN"),
            ("old", "sound", "round to zero. No bar counts infinities or NaN, and the record does not tell"),
        ],
    )
    def test_none_are_too_large_only_if_none_is_infinite(self, page, path, run, name, words):
        show(page, path, f"#run={run}&tensor=activation&operator={name}/tanh/0&format=fp16")
        assert words in page.text("#histogram-caption")

    def test_it_opens_on_the_peak_or_says_that_it_cannot(self, page, path):
        show(page, path, "#run=long&statistic=amax&operator=a/tanh/0")
        assert (page.text("#snapshot-label"), page.text("#histogram-notice")) == ("step 13", "")
        page.select("#column", "std")
        assert page.text("#snapshot-label") == "step 32"
        assert "no histogram of step 27, the peak of std" in page.text("#histogram-notice")


class TestAnalyses:
    CHART = "[data-section=compare] .chart"

    @pytest.fixture(scope="class")
    @classmethod
    def path(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("analyses")
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(RANKED)))
        tune(model, [torch.randn(4, 4)], format="int8", max_error=1, out=folder / "tune")

        def row(n):
            own, error = {"rel_l2": 1e-3 + n * 1e-6}, {"rel_l2": 10 ** (n / 100 - 3)}
            values = {"kind": "row", "phase": "forward", "status": "ok", "own": own, "error": error}
            if n == 40:
                values |= {"status": "suspect", "detail": "eps differs.", "advice": None, "share": 0.75}
            address = f"model.language_model.decoder.layers.{n // 10}/linear/{n % 10}"
            return {"feature": "compare", "address": address, "values": {**values, "explained": 4e-3}}

        culprit = {"address": row(40)["address"], "visit": 0, **row(40)["values"]}
        verdict = {
            "kind": "verdict",
            "finding": culprit,
            "shares": [[culprit["address"], 0.75]],
            "outputs": {},
        }
        verdict |= {
            "reference": "a",
            "candidate": "b",
            "only_reference": [],
            "only_candidate": [],
            "notes": [],
        }
        write_run(folder / "compare", [*map(row, range(300)), {"feature": "compare", "values": verdict}])
        return report(folder).save(folder / "page.html")

    def assert_readable(self, page):
        for axis, start, end in (("x", "left", "right"), ("y", "top", "bottom")):
            ticks = f"{self.CHART} .{axis}tick text"
            labels, boxes = page.each(ticks), page.each(ticks, "it.getBoundingClientRect().toJSON()")
            assert len(set(labels)) == len(labels) >= 3
            boxes.sort(key=lambda box: box[start])
            assert all(one[end] <= other[start] for one, other in itertools.pairwise(boxes))

    def test_the_comparison_keeps_readable_axes_at_any_zoom_and_after_a_reload(self, page):
        self.assert_readable(page)
        for _ in range(3):
            before = page.js("location.hash")
            drag(page, f"{self.CHART} .nsewdrag", (0.4, 0.4), (0.65, 0.6))
            page.wait(f"location.hash !== {before!r}")
            self.assert_readable(page)
        labels = page.each(f"{self.CHART} :is(.xtick, .ytick) text")
        assert re.fullmatch(r".*layers\.15/linear/\d", labels[0])
        page.reload()
        assert page.each(f"{self.CHART} :is(.xtick, .ytick) text") == labels
        page.focus(self.CHART)
        page.press("Escape", "End", "Shift+PageUp", "Enter", "Home", "Enter")
        assert page.text("#operator-name").endswith("layers.28/linear/9")

    def test_the_comparison_labels_the_grounds_and_the_share_of_a_culprit_under_the_line(self, page):
        labels = f"{self.CHART} .annotation-text"
        assert page.each(labels)[1:] == ["eps differs.", "75% of the error"]
        boxes = page.each(labels, "it.getBoundingClientRect().toJSON()")
        assert all(one["bottom"] <= other["top"] for one, other in itertools.pairwise(boxes))
        assert page.each("[data-section=compare] .bar span", "it.style.width") == ["75%"]

    def test_the_ranking_has_all_its_rows_in_one_tab_stop(self, page):
        links = "[data-section=tune] tbody a"
        assert sorted(page.each(links)) == sorted(f"{n}/linear/0" for n in range(RANKED))
        assert page.each(links, "it.tabIndex").count(0) == 1
        assert page.on("[data-section=tune] .rows", "it.scrollWidth <= it.clientWidth")
        page.focus(links)
        page.press("End", "Enter")
        assert page.text("#operator-name") == page.each(links)[-1]
        assert "No batch was held out" in page.text("[data-section=tune] p")
        assert "8.00 bits" in page.text("[data-section=tune] p")
