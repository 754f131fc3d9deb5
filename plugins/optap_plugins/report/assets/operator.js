// One operator: its source line, what the sections say of it, and its curves.

const MOST_CURVES = 12;
const MOST_LINES = 16;

function drawOperator() {
  const operator = data.operators[view.operator];
  if (!operator) return;
  const [source, code] = operator.source;
  byId("operator-name").textContent = operator.label;
  byId("operator-source").replaceChildren(
    ...(source ? [element("span", { title: source }, source.replace(/.*[/\\]site-packages[/\\]/, ""))] : []),
    ...(code ? [element("br"), element("code", {}, code)] : []),
  );
  const facts = data.sections.flatMap((section) =>
    (section.texts.get(view.operator) ?? []).map((text) => [section.name, ...runTag(section.run).flatMap((tag) => [tag, " "]), text]),
  );
  listPairs(byId("operator-facts"), facts);

  const tabs = [];
  let group;
  data.tableOrder.forEach((number) => {
    if (!hasOperator(number, view.operator)) return;
    const table = data.tables[number];
    const name = hasSeveralRuns() ? `${table.run}: ${table.feature}` : table.feature;
    if (name !== group) tabs.push(element("span", { className: "muted" }, (group = name)));
    const tab = element("button", { onclick: () => update(tableChanges(number)) }, table.tensor || "values");
    tab.setAttribute("aria-pressed", number === view.table && view.about === null);
    tab.dataset.key = `tab ${number}`;
    tabs.push(tab);
  });
  byId("operator-tabs").replaceChildren(...tabs);
  byId("operator-scope").replaceChildren(...scopeWords(tabs.length > 0));
  drawValues();
}

/** Whose values the panel shows, and of which steps. */
function scopeWords(hasTabs) {
  const table = currentTable();
  const outside = isSelected(view.operator) ? "" : " This operator is not among the selected ones.";
  if (view.about !== null) {
    const others = hasTabs ? " The buttons above lead to those of other runs." : "";
    return [`The run ${view.about} has no statistics of this operator.${others}${outside}`];
  }
  if (!table) return outside ? [outside] : [];
  const name = table.tensor || "values";
  if (!hasOperator(view.table, view.operator)) {
    return [...runTag(table.run), ` ${table.feature} has no record of this operator's ${name}.${outside}`];
  }
  const parts = [`The ${name}`, table.dtypes[view.operator], view.steps && stepWords()];
  const tells = hasSeveralRuns() || outside || parts.slice(1).some(Boolean);
  return tells ? [...runTag(table.run), ` ${parts.filter(Boolean).join(", ")}.${outside}`] : [];
}

function listPairs(list, pairs) {
  list.replaceChildren(...pairs.flatMap(([name, ...parts]) => [element("dt", {}, name), element("dd", {}, ...parts)]));
}

/** The places in `column`'s points of the chosen operator's selected steps. */
function selectedPoints(column) {
  const { step, spans } = pointsOf(column);
  const [start, end] = spans.get(view.operator) ?? [0, 0];
  return Array.from({ length: end - start }, (_, i) => start + i).filter((i) => isStepSelected(step[i]));
}

function drawValues() {
  const table = view.about === null ? currentTable() : undefined;
  const current = currentColumn();
  const points = new Map(table?.columns.map((column) => [column, selectedPoints(column)]));
  const columns = [...points.keys()].filter((column) => points.get(column).length);
  columns.sort((a, b) => (b === current) - (a === current));
  const curves = columns.filter((column) => points.get(column).length > 1).slice(0, MOST_CURVES);

  byId("curves").querySelectorAll(".js-plotly-plot").forEach((chart) => Plotly.purge(chart));
  const panels = curves.map((column) => {
    const chart = element("div", { ariaLabel: `Curve of ${column.name}` });
    chart.dataset.key = `curve ${column.name}`;
    return element("div", { className: column === current ? "current" : "" }, element("h3", {}, column.name), chart);
  });
  byId("curves").replaceChildren(...panels);
  curves.forEach((column, i) => drawCurve(panels[i].lastChild, column, points.get(column), column === current));

  const pairs = columns
    .filter((column) => !curves.includes(column))
    .map((column) => {
      const [{ step, variant, value }, i] = [pointsOf(column), points.get(column).at(-1)];
      return [column.name, `${figure(value[i])} at step ${step[i]}${aside(variant[i])}`];
    });
  for (const [name, step, variant, text] of table?.texts[view.operator] ?? []) {
    pairs.push([name, `${text} at step ${step}${aside(variant)}`]);
  }
  listPairs(byId("operator-values"), pairs);
}

function drawCurve(target, column, indices, isLarge) {
  const { step, variant, value } = pointsOf(column);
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
      yaxis: valueAxis(indices.map((i) => value[i]), { fixedrange: true }),
      yaxis2: offScaleAxis(),
    },
    {
      describe: ({ customdata: i }) => `${column.name} = ${figure(value[i])}\nstep ${step[i]}${aside(variant[i])}`,
      choose: ({ customdata: i }) => update({ step: step[i], variant: variant[i] }),
      zoom([from, to]) {
        const within = indices.map((i) => step[i]).filter((one) => one >= from && one <= to);
        update({ steps: within.length ? extent(within) : view.steps, step: null });
      },
      unzoom: () => update({ steps: null }),
      cells: pointCells(indices.map((i) => ({ x: step[i], customdata: i }))),
    },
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
