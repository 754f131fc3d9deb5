// The heat map of operator by step. It never has more cells than pixels: a merged cell shows its peak.

const MOST_ROWS = 240;
const MOST_COLUMNS = 250;
const scaleOf = (...colours) => colours.map((colour, i) => [i / (colours.length - 1), colour]);
const themedScale = (name) => scaleOf(...themed(name).split(" "));

function drawHeatmap() {
  const column = currentColumn();
  const points = column && pointsOf(column);
  const width = column?.grid.steps || 1;
  const allRows = column ? [...points.spans.keys()].filter(isSelected) : [];
  if (column) column.steps ??= [...new Set(points.step)].sort((a, b) => a - b);
  const buckets = [...new Set(column?.steps.filter(isStepSelected).map((step) => Math.floor(step / width)))];
  byId("heatmap").hidden = !allRows.length || !buckets.length;
  if (byId("heatmap").hidden) {
    byId("heatmap-caption").textContent = !column
      ? "These records hold no numbers. The operator's panel shows them."
      : allRows.length
        ? "This statistic was not recorded in the selected steps."
        : `No operator with this statistic ${view.query ? "matches the search" : "is among the selected ones"}.`;
    return;
  }
  const rows = grouped(allRows, MOST_ROWS);
  const columns = grouped(buckets, MOST_COLUMNS);
  const cells = peaksOfCells(points, rows, columns, width);

  const isChange = view.colour === "change";
  const usual = isChange && new Map(allRows.map((operator) => [operator, medianSize(points, operator)]));
  const shown = cells.map((row) =>
    row.map((i) => {
      if (i < 0) return null;
      const value = points.value[i];
      return isChange && Number.isFinite(value) ? Math.abs(value) / usual.get(points.operator[i]) || 0 : value;
    }),
  );
  const finite = shown.flat().filter(Number.isFinite);
  const colours = isChange ? changeColours(finite) : valueColours(finite, view.peak);
  const grid = { type: "heatmap", x: columns.edges, y: rows.edges, hoverongaps: false };
  Object.assign(grid, { xgap: +(columns.groups.length <= 60), ygap: +(rows.groups.length <= 60) });
  const traces = [
    {
      ...grid,
      ...colours.trace,
      z: shown.map((row) => row.map((value) => (Number.isFinite(value) ? colours.place(value) : null))),
    },
  ];
  const isLost = (value) => value !== null && !Number.isFinite(value);
  const hasLost = shown.some((row) => row.some(isLost));
  if (hasLost) {
    const z = shown.map((row) => row.map((value) => (isLost(value) ? 1 : null)));
    traces.push({ ...grid, z, showscale: false, colorscale: scaleOf("#f0143c", "#f0143c") });
  }

  const height = Math.min(Math.max(allRows.length * 19, 90), 480) + 46;
  const stepAt = (place) => String(buckets[place] * width);
  const labelAt = (place) => plain(shortened(data.operators[allRows[place]].label, innerWidth < 800 ? 22 : 48));
  const placeOf = new Map(allRows.map((operator, place) => [operator, place]));
  const rowPeaks = shown.map((row, r) => {
    const sizes = row.map((value) => (value === null ? -Infinity : severity(value, view.peak)));
    const size = Math.max(...sizes);
    return { size, place: placeOf.get(points.operator[cells[r][sizes.indexOf(size)]]) ?? rows.edges[r] + 0.5 };
  });
  const labelled = spaced(rowPeaks, (13 * allRows.length) / (height - 46));
  const describe = ({ pointNumber: [row, place] }) => {
    const i = cells[row][place];
    if (i < 0) return `${data.operators[rows.groups[row][0]].label}\nstep ${stepAt(columns.edges[place] + 0.5)}: no record`;
    const label = data.operators[points.operator[i]].label + aside(points.variant[i]);
    return `${label}\nstep ${points.step[i]}: ${column.name} = ${figure(points.value[i])}`;
  };
  const choose = ({ pointNumber: [row, place] }) => {
    const i = cells[row][place];
    goToOperator(i < 0 ? rows.groups[row][0] : points.operator[i], i < 0 ? {} : { step: points.step[i], variant: points.variant[i] });
  };
  // The items whose middle is in the range, and at least the nearest one.
  const ends = (items, [from, to]) => {
    const places = Math.ceil(from) <= to ? [Math.ceil(from), Math.floor(to)] : [Math.round(from), Math.round(from)];
    return places.map((place) => items[Math.min(Math.max(place, 0), items.length - 1)]);
  };
  const zoom = (x, y) => {
    const [first, last] = x ? ends(buckets, x) : [];
    const steps = x && [Math.max(first * width, view.steps?.[0] ?? 0), Math.min((last + 1) * width - 1, view.steps?.[1] ?? Infinity)];
    update({ steps: steps ?? view.steps, rows: y ? ends(allRows, y) : view.rows, step: null });
  };
  const chosen = rows.groups.findIndex((operators) => operators.includes(view.operator));
  // Beside the cells: a frame around a thin row would pass for its colour.
  const pointer = { text: "◀", xref: "paper", x: 1, xanchor: "left", xshift: -2, showarrow: false, font: { color: themed("accent") } };
  draw(
    byId("heatmap"),
    traces,
    {
      height,
      xaxis: axis({ ...titled("step"), ...ticks(buckets.length, evenly(buckets.length, 12), stepAt) }),
      yaxis: axis({
        ...ticks(allRows.length, labelled, labelAt, true),
        tickfont: { family: themed("mono"), size: 11 },
      }),
      annotations: chosen < 0 ? [] : [{ ...pointer, y: allRows.indexOf(view.operator) }],
    },
    { describe, choose, zoom, unzoom: showAll, cells: gridCells(columns.edges, rows.edges, chosen) },
  );

  const merged = [
    rows.size * column.grid.operators > 1 && counted(Math.max(rows.size, column.grid.operators), "operator"),
    columns.size * width > 1 && (columns.size > 1 ? "several steps" : counted(width, "step")),
    points.variant.some(Boolean) && "all ranks, visits and outputs",
  ].filter(Boolean);
  byId("heatmap-caption").textContent = [
    `${counted(allRows.length, "operator")} in call order. Click a cell for its operator, or drag to select steps and operators.`,
    labelled.length < allRows.length && "The rows that stand out are labelled.",
    isChange && "Colour is the magnitude over the median of its row.",
    hasLost && "Red is NaN or infinity.",
    merged.length && `A cell shows the peak of ${merged.join(" and ")}.`,
    column.grid.steps && "The run is thinned to its extremes: --select, --start and --stop show a part in full.",
  ]
    .filter(Boolean)
    .join(" ");
}

/** The items in at most `most` groups. An item's place on the axis is its index. */
function grouped(items, most) {
  const size = Math.ceil(items.length / most);
  const [groups, edges] = [[], [-0.5]];
  for (let start = 0; start < items.length; start += size) {
    groups.push(items.slice(start, start + size));
    edges.push(Math.min(start + size, items.length) - 0.5);
  }
  return { groups, edges, size };
}

/** The index of each cell's peak, or -1. */
function peaksOfCells(points, rows, columns, width) {
  const { peak } = view;
  const places = new Map(columns.groups.flatMap((buckets, place) => buckets.map((bucket) => [bucket, place])));
  return rows.groups.map((operators) => {
    const best = columns.groups.map(() => -1);
    for (const operator of operators) {
      for (let [i, end] = points.spans.get(operator); i < end; i++) {
        const place = places.get(Math.floor(points.step[i] / width));
        if (place === undefined || !isStepSelected(points.step[i])) continue;
        const known = best[place];
        if (known < 0 || severity(points.value[i], peak) > severity(points.value[known], peak)) best[place] = i;
      }
    }
    return best;
  });
}

function evenly(count, most) {
  const places = [];
  for (let place = 0; place < count; place += Math.ceil(count / most)) places.push(place);
  return places;
}

/** Where not every row has room for a label, those that stand out get one. */
function spaced(rows, gap) {
  const places = [];
  for (const { place } of rows.sort((a, b) => b.size - a.size || 0)) {
    if (places.every((other) => Math.abs(other - place) >= gap)) places.push(place);
  }
  return places.sort((a, b) => a - b);
}

function ticks(count, places, labelAt, isReversed = false) {
  const range = isReversed ? [count - 0.5, -0.5] : [-0.5, count - 0.5];
  const marks = { ticks: "outside", ticklen: 5, tickcolor: themed("muted"), showgrid: false };
  return { tickvals: places, ticktext: places.map(labelAt), range, ...marks };
}

function medianSize(points, operator) {
  const sizes = points.value.slice(...points.spans.get(operator)).map(Math.abs);
  const sorted = sizes.filter((size) => size > 0 && size < Infinity).sort();
  return sorted[sorted.length >> 1] ?? 1;
}

function colourBar(marks, place, label) {
  const placed = marks && { tickvals: marks.map(place), ticktext: marks.map(label) };
  return { thickness: 10, outlinewidth: 0, xpad: 6, ypad: 4, exponentformat: "e", ...placed };
}

/** Linear, or by orders of magnitude where the values span more than two; signed values diverge from zero. */
function valueColours(values, peak) {
  const [low, high] = values.length ? extent(values) : [0, 1];
  const sizes = Float64Array.from(values.filter(Boolean), Math.abs).sort();
  const top = sizes.at(-1) ?? 1;
  const floor = low > 0 || high < 0 ? sizes[0] : sizes[Math.floor(sizes.length / 10)];
  const isSigned = low < 0 && high > 0;
  let [place, marks] = [(value) => value, null];
  if (top > 100 * floor) {
    const [first, last] = [Math.log10(floor), Math.log10(top)];
    const gap = low > 0 || high < 0 ? 0 : (last - first) / 8; // keeps zero apart from the floor
    place = (value) => value && Math.sign(value) * Math.max(Math.log10(Math.abs(value)) - first + gap, 0);
    marks = gap ? [0] : [];
    const stride = Math.ceil((last - first) / (isSigned ? 3 : 6));
    for (let power = Math.floor(last); power >= first; power -= stride) {
      marks.push(...[10 ** power, -(10 ** power)].filter((mark) => mark >= low && mark <= high));
    }
  }
  const [zmin, zmax] = isSigned ? [-place(top), place(top)] : [place(low), place(high)];
  const trace = {
    colorscale: themedScale(isSigned ? "signed" : "rising"),
    reversescale: !isSigned && (peak === "lowest" || (peak === "magnitude" && low < 0)),
    zmin,
    zmax: zmax > zmin ? zmax : zmin + (Math.abs(zmin) || 1),
    colorbar: colourBar(marks, place, figure),
  };
  return { place, trace };
}

function changeColours(ratios) {
  const [low, high] = extent(ratios.filter(Boolean).map(Math.log2));
  const reach = Math.min(Math.max(1, Math.ceil(Math.max(-low, high))), 6);
  const place = (ratio) => Math.min(Math.max(Math.log2(ratio), -reach), reach);
  const marks = [...new Set([-reach, -(reach >> 1), 0, reach >> 1, reach])].map((power) => 2 ** power);
  const label = (ratio) => (ratio < 1 ? `÷${1 / ratio}` : `×${ratio}`);
  return { place, trace: { colorscale: themedScale("signed"), zmin: -reach, zmax: reach, colorbar: colourBar(marks, place, label) } };
}
