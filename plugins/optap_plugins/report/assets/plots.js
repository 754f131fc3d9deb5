// What all charts share: colours, axes, and a tooltip that shows text as text.

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const SERIES = ["#3b6fe0", "#e07b00", "#1d9a6c", "#9a5bd6", "#0e9bb5", "#b59400", "#d6568f", "#7a8699"];

/** Plotly reads a few tags in its labels, links among them. */
const plain = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const shortened = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

function axis(options = {}) {
  const line = themed("line");
  return { gridcolor: line, linecolor: line, zeroline: false, automargin: true, exponentformat: "e", ...options };
}

const titled = (text) => ({ title: { text: plain(text), standoff: 6, font: { size: 12 } } });

/** Logarithmic where the values are positive and far apart. */
function valueAxis(values, options = {}) {
  const [low, high] = extent(values);
  const isLog = low > 0 && high > 100 * low;
  return axis({ ...(isLog ? logAxis(low, high) : { type: "linear", nticks: 5 }), ...options });
}

/** With round ticks at any zoom: Plotly's own leave a narrow range without one. */
function logAxis(low, high) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const decades = Math.log10(high) - Math.log10(low);
  const stride = Math.max(1, Math.ceil(decades / 7));
  let marks = [];
  for (let power = first; power <= last; power += stride) {
    marks.push(...(decades > 3.2 ? [1] : [1, 2, 5]).map((digit) => Number(`${digit}e${power}`)));
  }
  if (decades < 1) marks = roundNumbers(low, high);
  const digits = Math.min(15, 3 + Math.max(0, Math.ceil(-Math.log10(decades || 1))));
  const label = (mark) => (decades < 0.05 ? mark.toPrecision(digits) : figure(mark));
  return { type: "log", tickvals: marks, ticktext: marks.map(label) };
}

/** Up to eight multiples of 1, 2 or 5 times a power of ten, and of `finest`, from `low` to `high`. */
function roundNumbers(low, high, finest = 0) {
  if (!(high > low)) return [low];
  const unit = 10 ** Math.floor(Math.log10((high - low) / 7));
  const gap = Math.max(finest, unit * [1, 2, 5, 10].find((times) => (high - low) / (unit * times) <= 7));
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => Number(((first + i) * gap).toPrecision(12)));
}

function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return [low, high];
}

/**
 * `describe` gives a point's tooltip, and `choose` is called when one is clicked. `zoom` gets the ranges of x
 * and y that the reader has dragged over, and `unzoom` a double click. keyboard.js describes `cells`.
 */
function draw(target, traces, layout, { describe, choose, zoom, unzoom, cells }) {
  Plotly.react(
    target,
    traces.map((trace) => ({ hoverinfo: "none", ...trace })),
    {
      margin: { l: 8, r: 8, t: 8, b: 8 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: themed("sans"), size: 11, color: themed("muted") },
      hovermode: "closest",
      showlegend: false,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", font: { size: 12 } },
      ...layout,
    },
    { displayModeBar: false, responsive: true, showTips: false, doubleClick: false },
  );
  target.style.height = `${layout.height}px`;
  if (!target.handlers) {
    target.on("plotly_hover", ({ points, event }) => showTooltip(target.handlers.describe?.(points[0]), event));
    target.on("plotly_unhover", () => showTooltip());
    target.on("plotly_click", ({ points }) => target.handlers.choose?.(points[0]));
    target.on("plotly_doubleclick", () => target.handlers.unzoom?.());
    target.on("plotly_relayout", (change) => {
      const [x, y] = ["x", "y"].map((name) => draggedRange(target, change, `${name}axis`));
      if (x || y) target.handlers.zoom?.(x, y);
    });
    connectChartKeys(target);
  }
  target.handlers = { describe, choose, zoom, unzoom, cells };
}

/** In rising order, or null if the axis is as it was. A drag at the end of an axis changes that end alone. */
function draggedRange(target, change, name) {
  const isChanged = `${name}.range[0]` in change || `${name}.range[1]` in change;
  return isChanged ? [...target.layout[name].range].sort((a, b) => a - b) : null;
}

function showTooltip(text, event) {
  const tooltip = byId("tooltip");
  tooltip.hidden = !text;
  if (!text) return;
  Object.assign(tooltip, { textContent: text }).style.left = "0";
  const left = Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20);
  const below = event.clientY + 16;
  const top = below + tooltip.offsetHeight > innerHeight ? event.clientY - tooltip.offsetHeight - 10 : below;
  Object.assign(tooltip.style, { left: `${Math.max(0, left)}px`, top: `${top}px` });
}

/** Crosses along the top of a chart, for values that no axis can hold. */
function offScale(x, customdata) {
  const marker = { symbol: "x-thin", size: 7, line: { width: 2, color: themed("fault") } };
  const y = x.map(() => 0.95);
  return { type: "scatter", mode: "markers", name: "not finite", x, y, yaxis: "y2", customdata, marker };
}

const offScaleAxis = () => ({ overlaying: "y", range: [0, 1], visible: false, fixedrange: true });
