// Ties the controls to the views.

/** Show a table, and in it the statistic of this name, else the one shown now, else the most telling. */
function setView(table, name) {
  const names = data.tables[table].columns.map((column) => column.name);
  const before = currentColumn()?.name;
  const wanted = [name, before, "amax", "max"].find((one) => names.includes(one)) ?? names[0];
  Object.assign(state, { table, column: names.indexOf(wanted) });
  byId("table").value = table;
  byId("column").replaceChildren(...names.map((one) => new Option(one)));
  byId("column").selectedIndex = state.column;
  if (wanted !== before) byId("peak").value = usualPeak(wanted ?? "");
  if (names.length) drawHeatmap();
  else {
    byId("heatmap").hidden = true;
    byId("heatmap-caption").textContent = "These records hold no numbers. The operator's panel shows them.";
  }
}

function chooseView(table, name) {
  setView(table, name);
  drawTree();
  drawOperator();
}

function chooseOperator(operator, { scroll = false } = {}) {
  state.operator = operator;
  if (data.tables.length && !hasOperator(state.table, operator)) {
    const table = data.tables.findIndex((_, number) => hasOperator(number, operator));
    if (table >= 0) setView(table);
  }
  drawOperator();
  revealInTree(operator);
  showTooltip();
  if (scroll) byId("operator-name").scrollIntoView({ block: "center" });
}

function search(query) {
  const matches = query.trim() && matcher(query.trim());
  state.matches = matches ? data.operators.map((operator) => matches(operator.label)) : null;
  for (const box of document.querySelectorAll(".search")) if (box.value !== query) box.value = query;
  tree.limit = PAGE_OF_ROWS;
  drawHeatmap();
  drawTree();
}

function followLink(event) {
  const link = event.target.closest("a[href^='#']");
  if (!link) return;
  event.preventDefault(); // in a notebook's frame, the address would be that of the notebook
  const { operator, table, column } = link.dataset;
  if (operator !== undefined) {
    if (!isShown(Number(operator))) search("");
    if (table !== undefined) setView(Number(table), column);
    chooseOperator(Number(operator));
  }
  byId(link.getAttribute("href").slice(1)).scrollIntoView();
}

function connectControls() {
  const groups = new Map();
  data.tables.forEach(({ group, tensor }, number) => {
    if (!groups.has(group)) groups.set(group, element("optgroup", { label: group }));
    groups.get(group).append(new Option(tensor ? `${tensor} · ${group}` : group, number));
  });
  byId("table").append(...groups.values());
  byId("table").onchange = () => chooseView(Number(byId("table").value));
  byId("column").onchange = () => {
    chooseView(state.table, data.tables[state.table].columns[byId("column").selectedIndex].name);
  };
  byId("colour").onchange = byId("unzoom").onclick = () => drawHeatmap();
  byId("peak").onchange = () => (drawHeatmap(), drawTree());

  const useFormat = () => (byId("scaled").checked = Boolean(currentFormat()) && currentFormat().scaling !== "none");
  byId("format").append(...data.formats.map((format) => new Option(format.name)));
  byId("format").onchange = () => (useFormat(), drawHistogram());
  byId("scaled").onchange = byId("snapshot").oninput = drawHistogram;
  useFormat();

  for (const box of document.querySelectorAll(".search")) box.oninput = () => search(box.value);
  document.addEventListener("click", followLink);
  matchMedia("(prefers-color-scheme: dark)").onchange = () => (drawHeatmap(), drawOperator(), drawSections());
}

try {
  await load();
  prepareSections();
  buildTree();
  connectControls();
  const withNumbers = data.tables.findIndex((table) => table.columns.length);
  if (data.tables.length) setView(...(data.start.view ?? [Math.max(0, withNumbers)]));
  if (data.operators.length) {
    const [first = 0] = currentColumn() ? pointsOf(currentColumn()).spans.keys() : [];
    chooseOperator(data.start.operator ?? first);
  }
  drawSections();
  document.body.dataset.state = "ready";
} catch (error) {
  Object.assign(byId("failure"), { hidden: false, textContent: `The charts could not be drawn: ${error}` });
  document.body.dataset.state = "failed";
  throw error;
}
