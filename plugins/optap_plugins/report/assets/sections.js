// The sections of plugins, as cards.py describes them: their charts, and their notes on operators.

/** Give each section its texts by operator, and its column for the tree. */
function prepareSections() {
  for (const section of data.sections) {
    const [texts, cells, flagged] = [new Map(), new Map(), new Set()];
    for (const [operator, text, tagged, isFlagged] of section.notes) {
      const value = untagged(tagged);
      if (text) texts.get(operator)?.push(text) ?? texts.set(operator, [text]);
      if (isFlagged) flagged.add(operator);
      const isHighest = !cells.has(operator) || severity(value, "highest") > severity(cells.get(operator), "highest");
      if (value !== null && isHighest) cells.set(operator, value);
    }
    const treeColumn = { id: `${section.run}:${section.name}`, name: section.column, run: section.run, cells, flagged, peak: "highest" };
    Object.assign(section, { texts, treeColumn: cells.size ? treeColumn : undefined });
    for (const series of section.charts.flatMap((chart) => chart.series)) {
      series.y = Array.isArray(series.y) ? series.y.map(untagged) : untagged(series.y);
    }
  }
}

function drawSections() {
  data.sections.forEach((section, place) => {
    const targets = byId(`section-${place}`).querySelectorAll(".chart");
    section.charts.forEach((chart, i) => drawChart(targets[i], chart, `${place}.${i}`));
  });
}

function seriesStyle(style, color, isCrowded) {
  const markers = (marker) => ({ mode: "markers", marker: { color, ...marker } });
  return {
    line: { mode: "lines", line: { width: 1.5, color } },
    points: markers({ size: isCrowded ? 4 : 6 }),
    dashes: markers({ symbol: "line-ew", size: isCrowded ? 4 : 9, line: { width: 1, color } }),
    rings: markers({ symbol: "circle-open", size: 13, line: { width: 2 } }),
    stars: markers({ symbol: "star", size: 15 }),
    diamonds: markers({ symbol: "diamond-open", size: 9 }),
  }[style];
}

/** `id` is the chart's key among the view's zooms. */
function drawChart(target, chart, id) {
  const position = chart.x_scale === "counts" ? Math.log1p : Number;
  const x = chart.x.map(position);
  const [left, right] = extent(x);
  const margin = chart.x_scale === "modules" ? 0.5 + (right - left) / 100 : (right - left) / 25 || 0.1;
  target.ariaLabel = `Chart of ${chart.y_title || "values"} by ${chart.x_title || "place"}`;
  const zoomed = view.zooms[id];
  const range = zoomed?.x ?? [left - margin, right + margin];
  const isInView = (place) => place >= range[0] && place <= range[1];
  const isDrawable = (value) => Number.isFinite(value) && (value > 0 || chart.y_scale !== "log");
  const curves = chart.series.filter((series) => Array.isArray(series.y));

  const traces = chart.series.map(({ name, y, style, colour }, place) => {
    const color = typeof colour === "string" ? themed(colour) : SERIES[(colour ?? place) % SERIES.length];
    if (!Array.isArray(y)) {
      const ends = x.length && isDrawable(y) ? [left - margin, right + margin] : [];
      const line = { width: 1.5, dash: "dash", color };
      return { type: "scatter", mode: "lines", name: plain(name), x: ends, y: ends.map(() => y), line, hoverinfo: "skip" };
    }
    const drawn = [...x.keys()].filter((i) => isDrawable(y[i]));
    if (style === "line") drawn.sort((a, b) => x[a] - x[b]);
    const points = { x: drawn.map((i) => x[i]), y: drawn.map((i) => y[i]), customdata: drawn };
    // A line through one point would not show.
    const shape = style === "line" && drawn.length === 1 ? "points" : style;
    return { type: "scatter", name: plain(name), ...points, ...seriesStyle(shape, color, x.length > 400) };
  });
  const values = traces.flatMap((trace) => trace.y.filter((_, i) => !trace.customdata || isInView(trace.x[i])));
  const yaxis = chartValueAxis(chart, extent(values), zoomed?.y);
  const lost = [...x.keys()].filter((i) => curves.some(({ y }) => y[i] !== null && !Number.isFinite(y[i])));
  if (lost.length) traces.push(offScale(lost.map((i) => x[i]), lost));

  const marks = chart.marks
    .map(({ x, label, level }) => ({ x: position(x), label, level, color: themed(level ?? "muted") }))
    .filter((mark) => isInView(mark.x));
  const setZoom = (ranges) => {
    const { [id]: _, ...others } = view.zooms;
    update({ zooms: ranges ? { ...others, [id]: ranges } : others, at: target.closest(".card").id });
  };
  const onclick = () => (setZoom(null), target.focus({ preventScroll: true }));
  Object.assign(target.nextElementSibling, { hidden: !zoomed, onclick });
  const describe = ({ customdata: i }) => {
    const values = curves.filter(({ y }) => y[i] !== null).map(({ name, y }) => `${name} ${figure(y[i])}`);
    const heading = data.operators[chart.operators[i]]?.label ?? `${chart.x_title} ${figure(chart.x[i])}`.trim();
    return [heading, chart.tooltips[i], values.join(", ")].filter(Boolean).join("\n");
  };
  draw(
    target,
    traces,
    {
      height: 360,
      showlegend: true,
      xaxis: axis({ ...titled(chart.x_title), ...(x.length ? { range, ...chartTicks(chart, target.clientWidth, range) } : {}) }),
      yaxis,
      yaxis2: offScaleAxis(),
      shapes: marks.map(({ x, color }) => (
        { type: "line", x0: x, x1: x, y0: 0, y1: 1, yref: "paper", layer: "below", line: { width: 1, dash: "dot", color } }
      )),
      // A mark with a level is labelled at the top, on the side that has room, and any other at the bottom.
      // Each has a line to itself.
      annotations: marks.map(({ x, label, level, color }, place) => {
        const isLeft = x - range[0] > (range[1] - range[0]) * (level ? 0.25 : 0.85);
        const side = { xanchor: isLeft ? "right" : "left", xshift: isLeft ? -10 : 10 };
        const before = marks.slice(0, place).filter((other) => Boolean(other.level) === Boolean(level)).length % 5;
        const height = { y: level ? 1 - 0.07 * before : 0.08 + 0.07 * before, yref: "paper", yanchor: "top" };
        return { text: plain(label), x, ...height, ...side, showarrow: false, bgcolor: themed("card"), font: { size: 12, color } };
      }),
    },
    {
      describe,
      choose: ({ customdata: i }) => i in chart.operators && goToOperator(chart.operators[i], { run: target.closest(".card").dataset.run }),
      zoom: (x, y) => setZoom({ x: x ?? range, y: y ?? zoomed?.y }),
      unzoom: () => setZoom(null),
      cells: pointCells(x.map((place, i) => ({ x: place, customdata: i })).filter((point) => isInView(point.x))),
    },
  );
}

/** `zoomed` is the range that the reader has chosen, on a log scale in powers of ten. */
function chartValueAxis({ y_title: title, y_scale: scale, y_min: least }, [low, high], zoomed) {
  if (low > high && !zoomed) return axis({ ...titled(title), type: scale, showticklabels: false });
  const floor = least !== null && least < high ? Math.max(low, least) : low;
  if (scale === "log") {
    const range = zoomed ?? [Math.log10(floor) - 0.2, Math.log10(high) + 0.5];
    return axis({ ...titled(title), ...logAxis(10 ** range[0], 10 ** range[1]), range });
  }
  const range = zoomed ?? (floor > low ? [floor, high + (high - floor) / 10] : undefined);
  return axis({ ...titled(title), range });
}

/** Ticks for the `range` in view, so that a zoomed chart has as many as a whole one. */
function chartTicks({ x, x_scale: scale, operators }, width, [from, to]) {
  if (scale === "counts") {
    const [low, high] = [Math.expm1(Math.max(from, 0)), Math.expm1(to)];
    let counts = [0, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 5000, 20000, 100000, 1000000];
    if (counts.filter((count) => count >= low && count <= high).length < 4) counts = roundNumbers(low, high, 1);
    return { tickvals: counts.map(Math.log1p), ticktext: counts.map(String) };
  }
  if (scale !== "modules") return {};
  const inView = [...x.keys()].filter((i) => x[i] >= from && x[i] <= to);
  const stride = Math.ceil(inView.length / Math.max(2, Math.floor(width / 250))); // room for 30 letters
  const ticked = inView.filter((_, place) => place % stride === stride >> 1);
  const addresses = ticked.map((i) => data.operators[operators[i]].address);
  const modules = addresses.map((address) => address.split("/")[0] || address);
  // Modules are enough while they tell the ticks apart. The end of a name says the most.
  const labels = stride > 1 && new Set(modules).size === modules.length ? modules : addresses;
  return { tickvals: ticked.map((i) => x[i]), ticktext: labels.map((label) => plain(shortened(label, 30))), tickangle: 0 };
}
