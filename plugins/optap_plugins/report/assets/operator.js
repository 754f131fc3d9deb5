// One operator: its source line, what the sections say of it, and its curves.

const MOST_CURVES = 12;
const MOST_LINES = 16;

function drawOperator() {
  const operator = data.operators[state.operator];
  if (!operator) return;
  const [source, code] = operator.source;
  byId("operator-name").textContent = operator.label;
  byId("operator-source").replaceChildren(
    ...(source ? [element("span", { title: source }, source.replace(/.*[/\\]site-packages[/\\]/, ""))] : []),
    ...(code ? [element("br"), element("code", {}, code)] : []),
  );
  const facts = data.sections.flatMap((section) =>
    (section.texts.get(state.operator) ?? []).map((text) => [section.label, text]),
  );
  listPairs(byId("operator-facts"), facts);

  const tabs = [];
  let group;
  data.tableOrder.forEach((number) => {
    const table = data.tables[number];
    if (!hasOperator(number, state.operator)) return;
    if (table.group !== group) tabs.push(element("span", { className: "muted" }, (group = table.group)));
    const tab = element("button", { onclick: () => chooseView(number) }, table.tensor || "values");
    tab.setAttribute("aria-pressed", number === state.table);
    tabs.push(tab);
  });
  byId("operator-tabs").replaceChildren(...tabs);
  drawValues();
}

function hasOperator(number, operator) {
  const { columns, texts } = data.tables[number];
  const isInColumn = (column) => pointsOf(column).spans.has(operator);
  return operator in texts || `${number} ${operator}` in data.histograms || columns.some(isInColumn);
}

function listPairs(list, pairs) {
  list.replaceChildren(...pairs.flatMap(([name, text]) => [element("dt", {}, name), element("dd", {}, text)]));
}

function drawValues() {
  const table = data.tables[state.table];
  const current = currentColumn();
  const columns = (table?.columns ?? []).filter((column) => pointsOf(column).spans.has(state.operator));
  columns.sort((a, b) => (b === current) - (a === current));
  const spanOf = (column) => pointsOf(column).spans.get(state.operator);
  const curves = columns.filter((column) => spanOf(column)[1] - spanOf(column)[0] > 1).slice(0, MOST_CURVES);

  byId("curves").querySelectorAll(".js-plotly-plot").forEach((chart) => Plotly.purge(chart));
  const panels = curves.map((column) =>
    element("div", { className: column === current ? "current" : "" }, element("h3", {}, column.name), element("div")),
  );
  byId("curves").replaceChildren(...panels);
  curves.forEach((column, i) => drawCurve(panels[i].lastChild, column, column === current));

  const pairs = columns
    .filter((column) => !curves.includes(column))
    .map((column) => {
      const [{ step, variant, value }, i] = [pointsOf(column), spanOf(column)[1] - 1];
      return [column.name, `${figure(value[i])} at step ${step[i]}${aside(variant[i])}`];
    });
  for (const [name, step, variant, text] of table?.texts[state.operator] ?? []) {
    pairs.push([name, `${text} at step ${step}${aside(variant)}`]);
  }
  listPairs(byId("operator-values"), pairs);

  // The histogram opens on the step of the peak, where there is one for it.
  const peakStep = columns[0] === current && current ? treeColumns()[1].cells.get(state.operator) : undefined;
  resetHistogram(peakStep);
}

function drawCurve(target, column, isLarge) {
  const { step, variant, value, spans } = pointsOf(column);
  const [start, end] = spans.get(state.operator);
  const indices = Array.from({ length: end - start }, (_, i) => start + i);
  let lines = new Map();
  for (const i of indices) lines.get(variant[i])?.push(i) ?? lines.set(variant[i], [i]);
  const isCrowded = lines.size > MOST_LINES || (column.grid.all_variants && lines.size > 1);
  if (isCrowded) lines = envelope(indices, step, value, column.grid.steps || 1);

  const traces = [...lines].map(([key, line], place) => ({
    type: "scatter",
    mode: line.length > 40 ? "lines" : "lines+markers",
    name: plain(isCrowded ? key : data.variants[key] || "first"),
    x: line.map((i) => step[i]),
    y: line.map((i) => (Number.isFinite(value[i]) ? value[i] : null)),
    customdata: line,
    line: { width: 1.5, color: SERIES[place % SERIES.length] },
    marker: { size: 4 },
  }));
  const lost = indices.filter((i) => !Number.isFinite(value[i]));
  const marked = lost.filter((_, place) => place % Math.ceil(lost.length / 200) === 0);
  if (lost.length) traces.push(offScale(marked.map((i) => step[i]), marked));
  const [first, last] = extent(indices.map((i) => step[i]));
  const showlegend = isLarge && traces.length > 1;
  draw(
    target,
    traces,
    {
      height: (isLarge ? 160 : 110) + 24 * showlegend,
      showlegend,
      xaxis: axis({ exponentformat: "none", ...(last - first < 8 ? { dtick: 1 } : {}), ...(isLarge ? titled("step") : {}) }),
      yaxis: valueAxis(indices.map((i) => value[i])),
      yaxis2: offScaleAxis(),
    },
    { describe: ({ customdata: i }) => `${column.name} = ${figure(value[i])}\nstep ${step[i]}${aside(variant[i])}` },
  );
}

/** Too many ranks for a line each: the highest and the lowest of them in each stretch of steps. */
function envelope(indices, step, value, width) {
  const ends = ["highest", "lowest"].map((peak) => {
    const best = new Map();
    for (const i of indices) {
      const bucket = Math.floor(step[i] / width);
      const known = best.get(bucket);
      if (known === undefined || severity(value[i], peak) > severity(value[known], peak)) best.set(bucket, i);
    }
    return [peak, [...best.values()].sort((a, b) => step[a] - step[b])];
  });
  return new Map(ends);
}
