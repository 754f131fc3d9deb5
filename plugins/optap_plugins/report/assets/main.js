// Ties the controls and the links to the view, and the view to the parts of the page.

const SELECTION = ["table", "column", "peak", "query", "steps", "rows", "operator"];

/** Each part, with the fields of the view that it depends on. */
const PARTS = [
  [drawHeatmap, [...SELECTION, "colour"]],
  [drawTree, [...SELECTION, "sort", "reversed", "folds"]],
  [drawOperator, [...SELECTION, "about"]],
  [drawHistogram, [...SELECTION, "about", "step", "variant", "format", "scaled"]],
  [scrollToChosenRow, ["operator"]],
  [drawSections, ["zooms"]],
];

function render(changed) {
  if (changed.includes("query") || changed.includes("rows")) tree.limit = PAGE_OF_ROWS;
  hideCursor();
  keepingFocus(() => {
    drawControls();
    for (const [part, fields] of PARTS) if (fields.some((field) => changed.includes(field))) part();
  });
}

function setOptions(select, options, value) {
  const given = JSON.stringify(options);
  if (select.given !== given) select.replaceChildren(...options.map(([key, text]) => new Option(text, key)));
  Object.assign(select, { given, value });
}

function drawControls() {
  const { run, columns = [] } = currentTable() ?? {};
  const runs = [...new Set(data.tables.map((table) => table.run))];
  const tables = data.tableOrder.filter((number) => data.tables[number].run === run);
  const named = (name) => [name, name];
  const tableName = ({ tensor, feature }) => (tensor ? `${tensor} · ${feature}` : feature);
  setOptions(byId("run"), runs.map(named), run);
  setOptions(byId("table"), tables.map((number) => [number, tableName(data.tables[number])]), view.table);
  setOptions(byId("column"), columns.map(({ name }) => named(name)), view.column);
  setOptions(byId("format"), data.formats.map(({ name }, place) => [place, name]), view.format);
  byId("run").parentElement.hidden = runs.length < 2;
  [byId("colour").value, byId("peak").value, byId("scaled").checked] = [view.colour, view.peak, view.scaled];

  Object.assign(byId("statistics-run"), { hidden: !hasSeveralRuns(), textContent: `run: ${run}` });
  const others = data.runs_with_findings.filter((other) => other !== run);
  const without = others.filter((other) => !runs.includes(other));
  const words = [`These charts show the run ${run} alone, and nothing of the findings of ${listed(others)}.`];
  if (without.length) words.push(`There are no statistics of ${listed(without)}.`);
  Object.assign(byId("other-runs"), { hidden: !others.length, textContent: words.join(" ") });
  const gaps = data.gaps[data.runs.indexOf(run)];
  const lack = `The heat map, the peaks and the curves lack what was lost of ${gaps}.`;
  Object.assign(byId("gaps"), { hidden: !gaps, textContent: gaps ? lack : "" });

  const { error = "" } = searched();
  for (const box of document.querySelectorAll(".search")) {
    if (box.value !== view.query) box.value = view.query;
    box.setAttribute("aria-invalid", Boolean(error));
  }
  for (const line of document.querySelectorAll(".search-error")) Object.assign(line, { hidden: !error, textContent: error });
  const [first = 0, last = Infinity] = view.steps ?? [];
  byId("first-step").value = view.steps ? first : "";
  byId("last-step").value = last < Infinity ? last : "";
  const ends = view.rows?.map((operator) => shortened(data.operators[operator].label, 48));
  byId("selection").textContent = ends ? `Operators from ${ends[0]} to ${ends[1]}` : "";
  byId("unzoom").hidden = !view.steps && !view.rows;
}

const showAll = () => update({ steps: null, rows: null });

/** The changes that lead to an operator's panel. Whatever part of the selection would hide it is dropped. */
function panelChanges(operator, place) {
  const changes = { ...operatorChanges(operator, place), at: "operator-name" };
  if (searched().matches?.[operator] === false) changes.query = "";
  if (!isWithin(view.rows, operator)) changes.rows = null;
  if (changes.step !== null && !isStepSelected(changes.step)) changes.steps = null;
  return changes;
}

function goToOperator(operator, place) {
  update(panelChanges(operator, place));
  arrive();
}

/** Bring the part that a link has led to into view, and give it the focus, so that Tab goes on from there. */
function arrive() {
  const target = byId(view.at);
  if (!target) return;
  if (!target.hasAttribute("tabindex")) target.tabIndex = -1;
  (target.closest(".card") ?? target).scrollIntoView();
  target.focus({ preventScroll: true });
}

function linkChanges(link) {
  link.dataset.at ??= link.getAttribute("href").slice(1);
  const { at, operator, table, column, step } = link.dataset;
  if (operator === undefined) return { at };
  const number = (text) => (text === undefined ? undefined : Number(text));
  const { run } = link.closest("[data-run]").dataset;
  return panelChanges(Number(operator), { run, table: number(table), column, step: number(step) });
}

function connectLinks() {
  const linkOf = (event) => event.target.closest?.("a[href^='#']");
  // A link's address is the whole view that it leads to, so that it can be copied or opened in a new tab.
  for (const type of ["pointerover", "focusin", "contextmenu"]) {
    document.addEventListener(type, (event) => {
      const link = linkOf(event);
      if (link) link.setAttribute("href", fragmentOf({ ...view, ...linkChanges(link) }));
    });
  }
  document.addEventListener("click", (event) => {
    const link = linkOf(event);
    const isForNewTab = event.ctrlKey || event.metaKey || event.shiftKey;
    if (!link || (isForNewTab && location.protocol !== "about:")) return;
    event.preventDefault(); // in a notebook's frame, the address would be that of the notebook
    update(linkChanges(link));
    arrive();
  });
}

/** The table of `run` that is most like the present one. */
function likeTable(run) {
  const { feature, tensor } = currentTable();
  const likeness = (table) => 2 * (table.feature === feature) + (table.tensor === tensor);
  const numbers = data.tableOrder.filter((number) => data.tables[number].run === run);
  return numbers.sort((a, b) => likeness(data.tables[b]) - likeness(data.tables[a]))[0];
}

/** An end that passes the other one takes it along. */
function typedSteps(box) {
  const read = (id, open) => (byId(id).value === "" ? open : Math.max(0, Math.round(byId(id).valueAsNumber)));
  const [first, last] = [read("first-step", 0), read("last-step", Infinity)];
  if (first > last) return box.id === "first-step" ? [first, first] : [last, last];
  return first === 0 && last === Infinity ? null : [first, last];
}

function connectControls() {
  const on = (id, changes, gesture) => (byId(id).onchange = ({ target }) => update(changes(target), gesture));
  on("run", ({ value }) => tableChanges(likeTable(value)));
  on("table", ({ value }) => tableChanges(Number(value)));
  on("column", ({ value }) => ({ ...tableChanges(view.table, value), step: null }));
  on("colour", ({ value }) => ({ colour: value }));
  on("peak", ({ value }) => ({ peak: value, step: null }));
  on("format", ({ value }) => ({ format: Number(value), scaled: isScaledFormat(Number(value)) }));
  on("scaled", ({ checked }) => ({ scaled: checked }));
  for (const id of ["first-step", "last-step"]) on(id, (box) => ({ steps: typedSteps(box), step: null }), id);
  byId("unzoom").onclick = () => (showAll(), byId("last-step").focus());
  byId("snapshot").oninput = ({ target }) => {
    const [step, variant] = selectedSnapshots()[target.value];
    update({ step, variant }, "snapshot");
  };
  for (const box of document.querySelectorAll(".search")) box.oninput = () => update({ query: box.value }, "search");
  connectLinks();
  connectTableKeys();
  addEventListener("popstate", () => {
    const before = view.at;
    restore();
    // The browser restores where an earlier entry was scrolled to. A fragment that was typed in has no state.
    if (view.at !== before && !history.state) arrive();
  });
  matchMedia("(prefers-color-scheme: dark)").onchange = () => render(Object.keys(view));
}

try {
  await load();
  prepareSections();
  buildTree();
  connectControls();
  restore();
  arrive();
  document.body.dataset.state = "ready";
} catch (error) {
  Object.assign(byId("failure"), { hidden: false, textContent: `The charts could not be drawn: ${error}` });
  document.body.dataset.state = "failed";
  throw error;
}
