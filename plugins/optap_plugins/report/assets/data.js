// The page's scripts are joined into one module, in the order that page.py lists.
// This one holds the data and small helpers.

const data = {};

const byId = (id) => document.getElementById(id);

/** Names from a run reach the document only through here and `textContent`, so they stay text. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function inflate(name) {
  const text = atob(byId(`data-${name}`).textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

async function load() {
  const [plotly, facts, tables, points] = await Promise.all(["plotly", "facts", "tables", "points"].map(inflate));
  const text = (bytes) => new TextDecoder().decode(bytes);
  document.head.append(element("script", { textContent: text(plotly) }));
  Object.assign(data, JSON.parse(text(facts)), { tables: JSON.parse(text(tables)), bytes: points });
  data.operators = data.operators.map(([model, address, source]) => {
    const name = address || "(no operator)";
    return { model, address, source: data.sources[source], label: model ? `${model}: ${name}` : name };
  });
  const groups = data.tables.map((table) => `${table.run}\n${table.feature}`);
  const place = (number) => groups.indexOf(groups[number]);
  data.tableOrder = [...groups.keys()].sort((a, b) => place(a) - place(b));
}

/** A number from the JSON of a run folder, which spells out those that are not finite. */
const untagged = (value) => (value?.$float ? { nan: NaN, inf: Infinity, "-inf": -Infinity }[value.$float] : value);

/** A column's points, as packing.py wrote them. `spans` has each operator's first index and end. */
function pointsOf(column) {
  if (column.points) return column.points;
  let offset = column.offset;
  const [operator, variant, step, value] = column.widths.map((width) => {
    const numbers = new Float64Array(column.count);
    for (let place = 0, weight = 1; place < width; place++, weight *= 256) {
      for (let i = 0; i < column.count; i++) numbers[i] += weight * data.bytes[offset++];
    }
    return numbers;
  });
  for (const numbers of [operator, variant, step]) {
    for (let i = 0, sum = 0; i < column.count; i++) {
      const coded = numbers[i];
      numbers[i] = sum += coded % 2 ? (1 - coded) / 2 : coded / 2;
    }
  }
  const double = new DataView(new ArrayBuffer(8));
  const spans = new Map();
  for (let i = 0; i < column.count; i++) {
    double.setUint32(0, value[i]);
    value[i] = double.getFloat64(0);
    if (!i || operator[i] !== operator[i - 1]) spans.set(operator[i], [i, i]);
    spans.get(operator[i])[1]++;
  }
  return (column.points = { operator, variant, step, value, spans });
}

function hasOperator(number, operator) {
  const { columns, texts } = data.tables[number];
  const isInColumn = (column) => pointsOf(column).spans.has(operator);
  return operator in texts || `${number} ${operator}` in data.histograms || columns.some(isInColumn);
}

/** How far a value goes in the direction that counts as a peak. NaN beats infinity, and that any number. */
function severity(value, peak) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? Infinity : Number.MAX_VALUE;
  return peak === "lowest" ? -value : peak === "highest" ? value : Math.abs(value);
}

const usualPeak = (name) => (/(sqnr_db|cosine|scale_inv_min)$/.test(name) ? "lowest" : "magnitude");

function figure(value) {
  if (value === null || value === undefined) return "";
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "inf" : "-inf";
  const size = Math.abs(value);
  if (size >= 1e3 && size < 1e6) return Math.round(value).toLocaleString("en");
  if (size && (size < 1e-3 || size >= 1e6)) return value.toExponential(2).replace(/\.?0*e\+?/, "e");
  return String(Number(value.toPrecision(4)));
}

const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const aside = (variant) => (data.variants[variant] ? ` (${data.variants[variant]})` : "");
const listed = (names) => new Intl.ListFormat("en-GB").format(names);
const hasSeveralRuns = () => data.runs.length > 1;
const runTag = (run) => (hasSeveralRuns() ? [element("span", { className: "tag" }, `run: ${run}`)] : []);

/**
 * Every word must occur in the label; `*` and `?` are wildcards, and `re:` starts a regular expression.
 * It throws a SyntaxError for a bad one.
 */
function matcher(query) {
  if (query.startsWith("re:")) {
    const pattern = new RegExp(query.slice(3));
    return (label) => pattern.test(label);
  }
  const literal = (word) => word.replace(/[.+^${}()|[\]\\]/g, "\\$&");
  const glob = (word) => literal(word.replace(/^\*+|\*+$/g, "")).replace(/\*+/g, ".*").replace(/\?/g, ".");
  const patterns = query.split(/\s+/).map((word) => new RegExp(glob(word), "i"));
  return (label) => patterns.every((pattern) => pattern.test(label));
}
