// What the reader has chosen. All parts of the page draw from `view`, only `update` changes it, and the
// URL's fragment holds all of it.

const view = {};

const blankView = () => ({
  table: 0,
  column: null, // the statistic's name
  colour: "value",
  peak: "magnitude",
  query: "",
  steps: null, // the first and the last selected step
  rows: null, // the first and the last selected operator, in call order
  operator: null, // the panel's
  about: null, // the panel's run, if that has no statistics of the operator
  step: null, // the histogram's, with its variant; by default that of the peak
  variant: null,
  format: 0,
  scaled: isScaledFormat(0),
  sort: null,
  reversed: false,
  folds: [], // the modules that are not as open or closed as at first
  zooms: {}, // by chart of a section, the ranges x and y
  at: null, // the id of the part of the page that the last change led to
});

const isScaledFormat = (format) => (data.formats[format]?.scaling ?? "none") !== "none";
const currentTable = () => data.tables[view.table];
const currentColumn = () => currentTable()?.columns.find((column) => column.name === view.column);
const isWithin = (range, number) => !range || (number >= range[0] && number <= range[1]);
const isStepSelected = (step) => isWithin(view.steps, step);
const isSelected = (operator) => isWithin(view.rows, operator) && (searched().matches?.[operator] ?? true);

function stepWords() {
  const [first, last] = view.steps;
  return first === last ? `step ${first}` : last < Infinity ? `steps ${first} to ${last}` : `steps from ${first} on`;
}

let lastSearch = { query: "" };

/** For the view's search: whether each operator `matches`, and the `error` in a bad expression. */
function searched() {
  const query = view.query.trim();
  if (query === lastSearch.query) return lastSearch;
  try {
    const test = query && matcher(query);
    lastSearch = { query, matches: test ? data.operators.map(({ label }) => test(label)) : undefined };
  } catch (error) {
    const cause = error.message.replace(/^Invalid regular expression: (\/.*\/: )?/s, "");
    lastSearch = { query, matches: data.operators.map(() => false), error: `The search is not a valid regular expression: ${cause}.` };
  }
  return lastSearch;
}

/** The changes that show a table, and in it the statistic `name`, else the present one, else the most telling. */
function tableChanges(table, name, from = view) {
  const names = data.tables[table].columns.map((column) => column.name);
  const telling = [names.findLast((one) => one.startsWith("amax")), "max"];
  const column = [name, from.column, ...telling].find((one) => names.includes(one)) ?? names[0] ?? null;
  return { table, column, about: null, peak: column === from.column ? from.peak : usualPeak(column ?? "") };
}

/**
 * The changes that show an operator in the panel, with a table that has it. A link from one `run`'s finding
 * or card leads to no other run's table, since a healthy run's curves would pass for the evidence.
 */
function operatorChanges(operator, { run, table, column, step = null, variant = null } = {}, from = view) {
  const changes = { operator, step, variant, about: null, folds: foldsRevealing(operator, from.folds) };
  const ofRun = run ?? data.tables[from.table]?.run;
  const fits = (number) => data.tables[number]?.run === ofRun && hasOperator(number, operator);
  table ??= data.tables.length ? [from.table, ...data.tableOrder].find(fits) : undefined;
  if (run === undefined) table ??= data.tableOrder.find((number) => hasOperator(number, operator));
  if (table !== undefined) return { ...tableChanges(table, column, from), ...changes };
  return { ...changes, about: data.tables.length && ofRun !== data.tables[from.table].run ? ofRun : null };
}

/** What the page opens on: the first finding that has a chart. */
function startView() {
  const start = blankView();
  const withNumbers = Math.max(0, data.tables.findIndex((table) => table.columns.length));
  const [table, name] = data.start.view ?? [withNumbers];
  if (data.tables.length) Object.assign(start, tableChanges(table, name, start));
  const column = data.tables[table]?.columns.find((one) => one.name === start.column);
  const [first = 0] = column ? pointsOf(column).spans.keys() : [];
  const { operator = first, run, step } = data.start;
  return data.operators.length ? Object.assign(start, operatorChanges(operator, { run, step }, start)) : start;
}

/** Names stand in it rather than numbers, so that it still fits when the report of a longer run replaces this one. */
function fragmentOf(chosen) {
  const table = data.tables[chosen.table];
  const label = (operator) => data.operators[operator]?.label;
  const fields = {
    run: hasSeveralRuns() ? table?.run : null,
    feature: table?.feature,
    tensor: table?.tensor,
    statistic: chosen.column,
    colour: chosen.colour === "value" ? null : chosen.colour,
    peak: chosen.peak === usualPeak(chosen.column ?? "") ? null : chosen.peak,
    search: chosen.query || null,
    steps: chosen.steps?.map((step) => (step < Infinity ? step : "")).join("-"),
    from: label(chosen.rows?.[0]),
    to: label(chosen.rows?.[1]),
    operator: label(chosen.operator),
    about: chosen.about,
    step: chosen.step,
    variant: data.variants[chosen.variant] || null,
    format: chosen.format ? data.formats[chosen.format].name : null,
    scaled: chosen.scaled === isScaledFormat(chosen.format) ? null : chosen.scaled,
    sort: chosen.sort,
    reversed: chosen.reversed || null,
    folds: chosen.folds.join("."),
    at: chosen.at,
  };
  for (const [id, { x, y = [] }] of Object.entries(chosen.zooms)) fields[`zoom${id}`] = [...x, ...y].join("_");
  const given = Object.entries(fields).filter(([, value]) => value !== null && value !== undefined);
  return `#${new URLSearchParams(given)}`.replaceAll("%2F", "/");
}

/** The view that a fragment describes, and the fields of it that this page cannot show. */
function viewOf(fragment) {
  const text = fragment.slice(1);
  if (!text.includes("=")) return [{ ...startView(), at: byId(text) ? text : null }, []];
  const [fields, lacking] = [new URLSearchParams(text), []];
  /** `parse` gives undefined for a value that does not fit. */
  const read = (name, parse = (value) => value) => {
    const value = fields.has(name) ? parse(fields.get(name)) : undefined;
    if (fields.has(name) && value === undefined) lacking.push(`${name}=${fields.get(name)}`);
    return value;
  };
  const among = (choices) => (value) => (choices.includes(value) ? value : undefined);
  const placeIn = (choices) => (value) => (choices.includes(value) ? choices.indexOf(value) : undefined);
  const flag = (value) => (["true", "false"].includes(value) ? value === "true" : undefined);
  const operatorOf = placeIn(data.operators.map(({ label }) => label));

  const start = startView();
  let tables = [start.table, ...data.tableOrder].filter((number) => data.tables[number]);
  for (const name of ["run", "feature", "tensor"]) {
    const value = read(name, among(tables.map((number) => data.tables[number][name])));
    if (value !== undefined) tables = tables.filter((number) => data.tables[number][name] === value);
  }
  const chosen = { ...blankView(), column: start.column, peak: start.peak };
  const statistic = read("statistic", among(data.tables[tables[0]]?.columns.map(({ name }) => name) ?? []));
  if (tables.length) Object.assign(chosen, tableChanges(tables[0], statistic, chosen));
  const operator = read("operator", operatorOf) ?? start.operator;
  const format = read("format", placeIn(data.formats.map(({ name }) => name))) ?? 0;
  const rows = [read("from", operatorOf), read("to", operatorOf)];
  const found = {
    operator,
    format,
    colour: read("colour", among(["value", "change"])),
    peak: read("peak", among(["magnitude", "highest", "lowest"])),
    query: read("search"),
    steps: read("steps", (value) => /^(\d+)-(\d*)$/.exec(value)?.slice(1).map((end) => (end ? Number(end) : Infinity))),
    rows: rows.includes(undefined) ? undefined : rows.sort((a, b) => a - b),
    about: read("about", among(data.runs)),
    step: read("step", (value) => (/^\d+$/.test(value) ? Number(value) : undefined)),
    variant: read("variant", placeIn(data.variants)),
    scaled: read("scaled", flag) ?? isScaledFormat(format),
    sort: read("sort", among(["peak", "step", "last", ...data.sections.map((section) => section.treeColumn?.id)])),
    reversed: read("reversed", flag),
    folds: read("folds", (value) => value.match(/\d+/g)?.map(Number) ?? []) ?? foldsRevealing(operator, []),
    at: read("at", (value) => (byId(value) ? value : undefined)),
  };
  for (const [name, value] of Object.entries(found)) chosen[name] = value ?? chosen[name];
  for (const name of [...fields.keys()].filter((key) => key.startsWith("zoom"))) {
    const ranges = read(name, zoomOf);
    if (ranges) chosen.zooms[name.slice(4)] = ranges;
  }
  return [chosen, lacking];
}

function zoomOf(text) {
  const [x0, x1, y0, y1] = text.split("_").map(Number);
  const isRange = (low, high) => low < high && Number.isFinite(high - low);
  if (!isRange(x0, x1) || (y0 !== undefined && !isRange(y0, y1))) return undefined;
  return { x: [x0, x1], y: y0 === undefined ? undefined : [y0, y1] };
}

let lastGesture = null;
let retryTimer;

/** Change the view, redraw, and add an entry to the history. Changes of one `gesture` in a row share an entry. */
function update(changes, gesture = null) {
  Object.assign(view, { at: null }, changes);
  byId("link-notice").hidden = true;
  remember(gesture !== null && gesture === lastGesture);
  lastGesture = gesture;
  render(Object.keys(changes));
}

function remember(isSameEntry) {
  const fragment = fragmentOf(view);
  clearTimeout(retryTimer);
  // A notebook's frame has no address of its own.
  if (location.protocol === "about:" || fragment === location.hash) return;
  try {
    history[isSameEntry ? "replaceState" : "pushState"]({}, "", fragment);
  } catch {
    retryTimer = setTimeout(remember, 1000, isSameEntry); // browsers limit how often a page may do this
  }
}

/** Show what the URL says, as the page opens and after Back. */
function restore() {
  const [chosen, lacking] = viewOf(location.hash);
  Object.assign(view, chosen);
  lastGesture = null;
  const textContent = `The link asks for what this page does not have, so that is left as usual: ${lacking.join(", ")}.`;
  Object.assign(byId("link-notice"), { hidden: !lacking.length, textContent });
  render(Object.keys(view));
}
