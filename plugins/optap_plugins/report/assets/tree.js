// The operators as a tree of modules. Searched, selected from or sorted, it becomes a list of whole addresses.

const PAGE_OF_ROWS = 400;
const tree = { root: null, leaves: [], limit: PAGE_OF_ROWS };

function buildTree() {
  let branches = 0;
  const branch = (name, parent) => ({ id: branches++, name, parent, children: [], modules: new Map() });
  tree.root = branch("", null);
  tree.leaves = data.operators.map(({ model, address, label }, operator) => {
    const [path, ...call] = address.split("/");
    let parent = tree.root;
    for (const name of [...(model ? [`${model}:`] : []), ...(path && call.length ? path.split(".") : [])]) {
      if (!parent.modules.has(name)) {
        parent.children.push(parent.modules.set(name, branch(name, parent)).get(name));
      }
      parent = parent.modules.get(name);
    }
    const leaf = { name: call.length ? `/${call.join("/")}` : address || label, parent, operator };
    // Records without an address get a row only if a table shows them.
    leaf.isListed = Boolean(address) || data.tables.some((_, table) => hasOperator(table, operator));
    if (leaf.isListed) parent.children.push(leaf);
    return leaf;
  });
  joinOnlyChildren(tree.root);
  // Open level by level, while the rows still fit about a screen.
  let level = tree.root.children;
  for (let rows = level.length; level.length; ) {
    const next = level.flatMap((node) => node.children ?? []);
    if ((rows += next.length) > 40) break;
    level.forEach((node) => (node.isOpenAtFirst = true));
    level = next;
  }
}

function joinOnlyChildren(node) {
  node.children = node.children.map((child) => {
    while (child.children?.length === 1) {
      const [only] = child.children;
      const dot = only.children && !child.name.endsWith(":") ? "." : "";
      child = Object.assign(only, { name: child.name + dot + only.name, parent: node });
    }
    if (child.children) joinOnlyChildren(child);
    return child;
  });
}

const isOpen = (node) => Boolean(node.isOpenAtFirst) !== view.folds.includes(node.id);

/** The view's folds, changed so that the row of `operator` shows. */
function foldsRevealing(operator, folds) {
  const changed = new Set(folds);
  for (let node = tree.leaves[operator]?.parent; node?.parent; node = node.parent) {
    changed[node.isOpenAtFirst ? "delete" : "add"](node.id);
  }
  return [...changed];
}

/** An operator's peak in the selected steps, with its step and variant, and its last value in them. */
function peakOf(column, operator) {
  if (!column) return undefined;
  const { step, variant, value, spans } = pointsOf(column);
  let [best, last] = [-1, -1];
  for (let [i, end] = spans.get(operator) ?? [0, 0]; i < end; i++) {
    if (!isStepSelected(step[i])) continue;
    if (best < 0) best = last = i;
    const [size, known] = [severity(value[i], view.peak), severity(value[best], view.peak)];
    if (size > known || (size === known && step[i] < step[best])) best = i;
    if (step[i] > step[last] || (step[i] === step[last] && size > severity(value[last], view.peak))) last = i;
  }
  return best < 0 ? undefined : { value: value[best], step: step[best], variant: variant[best], last: value[last] };
}

/** Each has an `id`, a `name`, a `run`, `cells` by operator, and the `peak` to take if modules sum it up. */
function treeColumns() {
  const columns = [];
  const column = currentColumn();
  if (column) {
    const [peaks, steps, lasts] = [new Map(), new Map(), new Map()];
    for (const operator of pointsOf(column).spans.keys()) {
      const found = peakOf(column, operator);
      if (!found) continue;
      peaks.set(operator, found.value);
      steps.set(operator, found.step);
      lasts.set(operator, found.last);
    }
    const [{ run }, { peak }] = [currentTable(), view];
    columns.push({ id: "peak", name: `peak ${shortened(column.name, 22)}`, run, cells: peaks, peak });
    columns.push({ id: "step", name: "at step", run, cells: steps, format: String });
    if (column.grid.operators === 1) columns.push({ id: "last", name: "last", run, cells: lasts, peak });
  }
  return [...columns, ...data.sections.flatMap((section) => section.treeColumn ?? [])];
}

function cellOf(node, column) {
  if (!node.children) return column.cells.get(node.operator);
  if (!column.peak) return undefined;
  let best;
  for (const child of node.children) {
    const value = cellOf(child, column);
    if (value === undefined) continue;
    if (best === undefined || severity(value, column.peak) > severity(best, column.peak)) best = value;
  }
  return best;
}

const isFlagged = (node, flagged) =>
  node.children?.some((child) => isFlagged(child, flagged)) ?? flagged.has(node.operator);

function visibleNodes(sorted) {
  if (!sorted && !view.query.trim() && !view.rows) {
    const open = (node, depth) =>
      node.children.flatMap((child) => [[child, depth], ...(child.children && isOpen(child) ? open(child, depth + 1) : [])]);
    return open(tree.root, 0);
  }
  let leaves = tree.leaves.filter((leaf) => leaf.isListed && isSelected(leaf.operator));
  if (sorted) {
    const has = (leaf) => sorted.cells.has(leaf.operator);
    const size = (leaf) => severity(sorted.cells.get(leaf.operator), sorted.peak);
    const ranked = leaves.filter(has).sort((a, b) => (view.reversed ? -1 : 1) * (size(b) - size(a)) || 0);
    leaves = [...ranked, ...leaves.filter((leaf) => !has(leaf))];
  }
  return leaves.map((leaf) => [leaf, null]);
}

function drawTree() {
  const columns = treeColumns();
  const sorted = columns.find((column) => column.id === view.sort);
  const nodes = visibleNodes(sorted);
  const chosen = nodes.findIndex(([node]) => node.operator === view.operator);
  const limit = Math.max(tree.limit, chosen < 5000 && !sorted ? chosen + 20 : 0);
  const rows = nodes.slice(0, limit).map(([node, depth]) => treeRow(node, depth, columns));
  const headings = [{ id: null, name: "operator" }, ...columns].map((column) => treeHeading(column, column === sorted));
  byId("tree").replaceChildren(element("thead", {}, element("tr", {}, ...headings)), element("tbody", {}, ...rows));
  setTabStop(byId("tree"), rows[chosen] ?? rows[0] ?? headings[0].firstChild);

  const total = counted(tree.leaves.filter((leaf) => leaf.isListed).length, "operator");
  const isNarrowed = view.query.trim() || view.rows;
  const caption = [isNarrowed ? `${nodes.length.toLocaleString("en")} of ${total} are selected. ` : `${total}. `];
  if (currentColumn()) caption.push(`Peaks are of the ${currentTable().tensor || "values"}${view.steps ? `, in ${stepWords()}` : ""}. `);
  caption.push(sorted ? "Click “operator” for the call order. " : "Click a heading to sort. ");
  tree.showMore = nodes.length > limit && (() => {
    tree.limit = limit + PAGE_OF_ROWS;
    drawTree();
    byId("tree").tBodies[0].rows[limit].focus();
  });
  if (tree.showMore) caption.push(element("button", { onclick: tree.showMore }, `Show more than ${limit} rows`));
  byId("tree-caption").replaceChildren(...caption);
}

function treeHeading({ id, name, run, peak }, isSorted) {
  const onclick = () => {
    update({ sort: id, reversed: isSorted && !view.reversed });
    byId("tree").parentElement.scrollTop = 0;
  };
  const button = element("button", { onclick, tabIndex: -1 }, name);
  button.dataset.key = `heading ${id}`;
  const cell = element("th", { className: id === null ? "" : "number" }, button);
  if (run && hasSeveralRuns()) cell.append(element("small", { title: `run: ${run}` }, shortened(run, 16)));
  if (isSorted) cell.setAttribute("aria-sort", view.reversed === (peak === "lowest") ? "descending" : "ascending");
  return cell;
}

function treeRow(node, depth, columns) {
  const name = element("td", {}, depth === null ? data.operators[node.operator].label : node.name);
  if (depth !== null) name.style.paddingLeft = `${6 + 14 * depth + (node.children ? 0 : 14)}px`;
  const cells = columns.map((column) => {
    const value = cellOf(node, column);
    if (value === undefined) return element("td");
    const isBad = !Number.isFinite(value) || (column.flagged && isFlagged(node, column.flagged));
    return element("td", { className: isBad ? "number bad" : "number" }, (column.format ?? figure)(value));
  });
  const row = element("tr", { tabIndex: -1 }, name, ...cells);
  row.dataset.key = node.children ? `module ${node.id}` : `operator ${node.operator}`;
  row.setAttribute("aria-level", (depth ?? 0) + 1);
  if (node.children) row.setAttribute("aria-expanded", isOpen(node));
  else row.setAttribute("aria-selected", node.operator === view.operator);
  row.onclick = () => {
    row.focus({ preventScroll: true });
    if (!node.children) return update(operatorChanges(node.operator));
    const others = view.folds.filter((id) => id !== node.id);
    update({ folds: others.length < view.folds.length ? others : [...others, node.id] }, "folds");
  };
  return row;
}

/** Up from the first row are the headings. Left and right fold a module, or move among the headings. */
function treeKey(event) {
  const table = byId("tree");
  const [rows, headings] = [[...table.tBodies[0].rows], [...table.querySelectorAll("th button")]];
  const { key, target } = event;
  const place = rows.indexOf(target);
  const level = (row) => Number(row.getAttribute("aria-level"));
  const expanded = target.getAttribute("aria-expanded");
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (place < 0) {
    const side = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (side) headings[headings.indexOf(target) + side]?.focus();
    else if (key === "ArrowDown") rows[0]?.focus();
    else return;
  } else if (key === "Enter" || key === " ") target.click();
  else if (key === "ArrowUp" && place === 0) headings[0].focus();
  else if (key === "ArrowDown" && place === rows.length - 1 && tree.showMore) tree.showMore();
  else if ((key === "ArrowRight" && expanded === "false") || (key === "ArrowLeft" && expanded === "true")) target.click();
  else if (key === "ArrowRight") expanded && rows[place + 1].focus();
  else if (key === "ArrowLeft") rows.slice(0, place).findLast((row) => level(row) < level(target))?.focus();
  else if (key in MOVES) rows[moved(place, MOVES[key], rows.length)].focus();
  else return;
  event.preventDefault();
}

function scrollToChosenRow() {
  const [pane, row] = [byId("tree").parentElement, byId("tree").querySelector('[aria-selected="true"]')];
  if (row && (row.offsetTop < pane.scrollTop + 24 || row.offsetTop > pane.scrollTop + pane.clientHeight - 20)) {
    pane.scrollTop = row.offsetTop - pane.clientHeight / 2;
  }
}
