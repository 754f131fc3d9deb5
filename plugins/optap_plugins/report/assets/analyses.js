// compare, tune and nonfinite: their charts, and what they add to the tree and to an operator's panel.

function prepareSections() {
  for (const section of data.sections) {
    const hasTwin = data.sections.some((other) => other !== section && other.kind === section.kind);
    const suffix = hasTwin ? ` (${section.run})` : "";
    const { facts, column } = { nonfinite: aboutNonfinite, compare: aboutCompare, tune: aboutTune }[section.kind](section);
    section.label = section.kind + suffix;
    section.treeColumn = column && { ...column, name: column.name + suffix, peak: "highest" };
    section.facts = new Map();
    for (const [operator, text] of facts) {
      section.facts.get(operator)?.push(text) ?? section.facts.set(operator, [text]);
    }
  }
}

const aboutNonfinite = (section) => ({ facts: section.facts });

function describeCall(call) {
  const figures = [["own error", call.own], ["rounding explains", call.explained], ["accumulated", call.error]]
    .filter(([, value]) => value !== null)
    .map(([name, value]) => `${name} ${figure(value)}`);
  const status = call.status === "ok" ? "" : ` ${call.status === "suspect" ? "Suspect" : "Not checked"}: ${call.detail}`;
  return `${call.phase}${aside(call.variant)}: ${figures.join(", ")}.${status}`;
}

function aboutCompare({ calls }) {
  const size = (call) => (call.own === null ? -1 : severity(call.own));
  const isWorse = (a, b) => ((a.status === "suspect") - (b.status === "suspect") || size(a) - size(b)) > 0;
  const worst = new Map();
  for (const call of calls) {
    for (const name of ["own", "error", "explained"]) call[name] = untagged(call[name]);
    const key = `${call.operator} ${call.phase}`;
    if (!worst.has(key) || isWorse(call, worst.get(key))) worst.set(key, call);
  }
  const measured = calls.filter((call) => call.own !== null).sort((a, b) => size(a) - size(b) || 0);
  const column = {
    name: "own error",
    cells: new Map(measured.map((call) => [call.operator, call.own])),
    flagged: new Set(calls.filter((call) => call.status === "suspect").map((call) => call.operator)),
  };
  return { facts: [...worst.values()].map((call) => [call.operator, describeCall(call)]), column };
}

function aboutTune({ ranking, formats, score_metric: metric }) {
  for (const one of ranking) one.score = untagged(one.score);
  const facts = ranking.map(({ operator, score, format, method, why }, place) => [
    operator,
    `${format ? `gets ${format}` : "kept"}. Number ${place + 1} by harm: ${method} ${metric} ${figure(score)} in ${formats[0]} (${why}).`,
  ]);
  const scored = ranking.filter((one) => one.score !== null);
  return { facts, column: { name: "harm", cells: new Map(scored.map((one) => [one.operator, one.score])) } };
}

function drawSections() {
  data.sections.forEach((section, place) => {
    const target = byId(`section-${place}`).querySelector(".chart");
    ({ compare: drawComparison, tune: drawCostCurve })[section.kind]?.(target, section);
  });
}

const isDrawable = (value) => value > 0 && value < Infinity;

function drawComparison(target, { calls, culprit }) {
  const series = (name, field, chosen, style) => {
    const drawn = chosen.filter((call) => isDrawable(call[field]));
    const [x, y] = [drawn.map((call) => call.place), drawn.map((call) => call[field])];
    return { type: "scatter", name, x, y, customdata: drawn.map((call) => calls.indexOf(call)), ...style };
  };
  const suspects = calls.filter((call) => call.status === "suspect");
  const traces = [
    series("accumulated error", "error", calls, { mode: "lines", line: { width: 1.5, color: SERIES[1] } }),
    series("own error", "own", calls, { mode: "markers", marker: { size: calls.length > 400 ? 4 : 6, color: SERIES[0] } }),
    series("most that rounding explains", "explained", calls.filter((call) => call.own), {
      mode: "markers",
      marker: { symbol: "line-ew", size: calls.length > 400 ? 4 : 9, line: { width: 1, color: themed("muted") } },
    }),
    series("suspect", "own", suspects, {
      mode: "markers",
      marker: { symbol: "circle-open", size: 13, color: themed("fault"), line: { width: 2 } },
    }),
  ];
  const [low, high] = extent(traces.flatMap((trace) => trace.y));
  // The own errors of wider types lie many decades lower, and would squeeze the rest into a strip.
  const [blamedLow] = extent(traces[3].y);
  const usual = Float64Array.from(traces[0].y).sort()[traces[0].y.length >> 1] ?? high;
  const floor = Math.max(low, Math.min(usual / 300, blamedLow / 10));
  const range = [Math.log10(floor) - 0.2, Math.log10(high) + 0.5];
  const lost = calls.filter((call) => [call.own, call.error].some((value) => value !== null && !Number.isFinite(value)));
  if (lost.length) traces.push(offScale(lost.map((call) => call.place), lost.map((call) => calls.indexOf(call))));

  const end = calls.at(-1).place;
  const blamed = suspects.find((call) => call.operator === culprit);
  const marks = [
    [blamed, blamed && `culprit: ${shortened(data.operators[culprit].label, 60)}`, "fault", 1],
    [calls.find((call) => call.phase === "backward"), "backward", "muted", 0.08],
  ].filter(([call]) => call);
  const ticked = calls.filter((_, i) => i % Math.ceil(calls.length / Math.max(2, target.clientWidth / 190)) === 0);
  const moduleOf = ({ address }) => (address.split("/")[0] || address).replace(/^(.{25})..+/, "$1…");
  draw(
    target,
    traces,
    {
      height: 340,
      showlegend: true,
      xaxis: axis({
        ...titled("operator calls, in order"),
        range: [-0.5 - end / 100, end + 0.5 + end / 100],
        tickvals: ticked.map((call) => call.place),
        ticktext: ticked.map((call) => plain(moduleOf(data.operators[call.operator]))),
      }),
      yaxis: axis({ ...titled("relative L2 error"), ...(low <= high ? { ...logAxis(floor, high), range } : { showticklabels: false }) }),
      yaxis2: offScaleAxis(),
      shapes: marks.map(([{ place }, , colour]) => (
        { type: "line", x0: place, x1: place, y0: 0, y1: 1, yref: "paper", layer: "below", line: { width: 1, dash: "dot", color: themed(colour) } }
      )),
      annotations: marks.map(([{ place }, text, colour, y]) => {
        const isLeft = colour === "fault" && place > end / 4;
        const side = { xanchor: isLeft ? "right" : "left", xshift: isLeft ? -10 : 10 };
        return { text: plain(text), x: place, y, yref: "paper", yanchor: "top", ...side, showarrow: false, bgcolor: themed("card"), font: { size: 12, color: themed(colour) } };
      }),
    },
    {
      describe: ({ customdata: i }) => `${data.operators[calls[i].operator].label}\n${describeCall(calls[i])}`,
      choose: ({ customdata: i }) => chooseOperator(calls[i].operator, { scroll: true }),
    },
  );
}

function drawCostCurve(target, { curve, formats, metric, budget, holdout }) {
  const byBits = formats.length > 1 && curve.every((point) => point.bits !== null);
  const chosen = curve.filter((point) => point.chosen);
  const series = (name, points, valueOf, style) => {
    const drawn = points.filter((point) => isDrawable(valueOf(point)));
    const x = drawn.map((point) => (byBits ? point.bits : Math.log1p(point.kept)));
    const customdata = drawn.map((point) => `${name}: ${metric} ${figure(valueOf(point))}\n${point.kept} kept${point.bits ? `, ${figure(point.bits)} bits` : ""}`);
    return { type: "scatter", mode: "markers", name, x, y: drawn.map(valueOf), customdata, ...style };
  };
  // Pruning tries several choices of one cost. The line follows the best of them.
  const best = new Map();
  for (const point of curve.filter((one) => isDrawable(one.estimate))) {
    const cost = byBits ? point.bits : point.kept;
    if (!(best.get(cost)?.estimate <= point.estimate)) best.set(cost, point);
  }
  const traces = [
    series("estimate", [...best.values()], (point) => point.estimate, { mode: "lines", line: { width: 1.5, color: themed("muted") } }),
    series("measured", curve, (point) => point.measured, { marker: { size: 7, color: SERIES[0] } }),
    series("the plan", chosen, (point) => point.measured, { marker: { symbol: "star", size: 15, color: themed("fine") } }),
    series("held out", chosen, () => holdout, { marker: { symbol: "diamond-open", size: 9, color: SERIES[1] } }),
  ];
  const [low, high] = extent([...traces.flatMap((trace) => trace.y), ...(isDrawable(budget) ? [budget] : [])]);
  const [left, right] = extent(traces.flatMap((trace) => trace.x));
  if (isDrawable(budget) && left <= right) {
    const line = { width: 1.5, dash: "dash", color: themed("fault") };
    traces.unshift({ type: "scatter", mode: "lines", name: "budget", x: [left - 0.1, right + 0.1], y: [budget, budget], line, hoverinfo: "skip" });
  }
  // Most of the gain lies in the first few operators, so the axis gives them room.
  const counts = [0, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 5000, 20000];
  const kept = { ...titled("operators kept"), tickvals: counts.map(Math.log1p), ticktext: counts.map(String) };
  draw(
    target,
    traces,
    {
      height: 380,
      showlegend: true,
      xaxis: axis(byBits ? titled("mean bits for each element") : kept),
      yaxis: axis({ ...titled(metric), ...(low <= high ? logAxis(low, high) : {}) }),
    },
    { describe: (point) => point.customdata },
  );
}
