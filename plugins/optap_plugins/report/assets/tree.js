// The operators as a tree of modules. Searched or sorted, it becomes a list of whole addresses.

const PAGE_OF_ROWS = 400;
const tree = { root: null, leaves: [], sort: null, limit: PAGE_OF_ROWS };

function buildTree() {
  const branch = (name, parent) => ({ name, parent, children: [], modules: new Map() });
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
    level.forEach((node) => (node.isOpen = true));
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

/** Each has a `name`, `cells` by operator, and for those that a module sums up, the `peak` to take. */
function treeColumns() {
  const columns = [];
  const column = currentColumn();
  if (column) {
    const { step, value, spans } = pointsOf(column);
    const peak = byId("peak").value;
    const [peaks, steps, lasts] = [new Map(), new Map(), new Map()];
    for (const [operator, [start, end]] of spans) {
      let [best, last] = [start, start];
      for (let i = start + 1; i < end; i++) {
        const [size, known] = [severity(value[i], peak), severity(value[best], peak)];
        if (size > known || (size === known && step[i] < step[best])) best = i;
        if (step[i] > step[last] || (step[i] === step[last] && size > severity(value[last], peak))) last = i;
      }
      peaks.set(operator, value[best]);
      steps.set(operator, step[best]);
      lasts.set(operator, value[last]);
    }
    columns.push({ name: `peak ${shortened(column.name, 22)}`, cells: peaks, peak });
    columns.push({ name: "at step", cells: steps, format: String });
    if (column.grid.operators === 1) columns.push({ name: "last", cells: lasts, peak });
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

function visibleNodes(columns) {
  const sorted = columns[tree.sort?.column];
  if (!sorted && !state.matches) {
    const open = (node, depth) =>
      node.children.flatMap((child) => [[child, depth], ...(child.children && child.isOpen ? open(child, depth + 1) : [])]);
    return open(tree.root, 0);
  }
  let leaves = tree.leaves.filter((leaf) => leaf.isListed && isShown(leaf.operator));
  if (sorted) {
    const has = (leaf) => sorted.cells.has(leaf.operator);
    const size = (leaf) => severity(sorted.cells.get(leaf.operator), sorted.peak);
    const ranked = leaves.filter(has).sort((a, b) => tree.sort.sign * (size(b) - size(a)) || 0);
    leaves = [...ranked, ...leaves.filter((leaf) => !has(leaf))];
  }
  return leaves.map((leaf) => [leaf, null]);
}

function drawTree() {
  const columns = treeColumns();
  const nodes = visibleNodes(columns);
  const heading = (name, place) => {
    const sign = tree.sort?.column === place ? -tree.sort.sign : 1;
    const onclick = () => {
      tree.sort = place < 0 ? null : { column: place, sign };
      drawTree();
      byId("tree").parentElement.scrollTop = 0;
    };
    const cell = element("th", { className: place < 0 ? "" : "number" }, element("button", { onclick }, name));
    if (tree.sort?.column === place) {
      const isFalling = tree.sort.sign > 0 === (columns[place].peak !== "lowest");
      cell.setAttribute("aria-sort", isFalling ? "descending" : "ascending");
    }
    return cell;
  };
  const chosen = nodes.findIndex(([node]) => node.operator === state.operator);
  const limit = state.matches || tree.sort ? tree.limit : Math.max(tree.limit, Math.min(chosen + 20, 5000));
  const rows = nodes.slice(0, limit).map(([node, depth]) => treeRow(node, depth, columns));
  const headings = [heading("operator", -1), ...columns.map((column, place) => heading(column.name, place))];
  byId("tree").replaceChildren(element("thead", {}, element("tr", {}, ...headings)), element("tbody", {}, ...rows));

  const total = counted(tree.leaves.filter((leaf) => leaf.isListed).length, "operator");
  const caption = [state.matches ? `${nodes.length.toLocaleString("en")} of ${total} match. ` : `${total}. `];
  caption.push(tree.sort ? "Click “operator” for the tree. " : "Click a heading to sort. ");
  if (nodes.length > limit) {
    const onclick = () => ((tree.limit = limit + PAGE_OF_ROWS), drawTree());
    caption.push(element("button", { onclick }, `Show more than ${limit} rows`));
  }
  byId("tree-caption").replaceChildren(...caption);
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
  const row = element("tr", { tabIndex: 0 }, name, ...cells);
  if (node.children) row.setAttribute("aria-expanded", Boolean(node.isOpen));
  else row.setAttribute("aria-selected", node.operator === state.operator);
  row.onclick = () => {
    const place = row.rowIndex;
    if (node.children) {
      node.isOpen = !node.isOpen;
      drawTree();
    } else chooseOperator(node.operator);
    byId("tree").rows[place]?.focus({ preventScroll: true });
  };
  row.onkeydown = (event) => {
    if (event.key === "Enter") row.click();
    else if (event.key === "ArrowDown") row.nextElementSibling?.focus();
    else if (event.key === "ArrowUp") row.previousElementSibling?.focus();
    else return;
    event.preventDefault();
  };
  return row;
}

function revealInTree(operator) {
  for (let node = tree.leaves[operator].parent; node; node = node.parent) node.isOpen = true;
  drawTree();
  const [pane, row] = [byId("tree").parentElement, byId("tree").querySelector('[aria-selected="true"]')];
  if (row && (row.offsetTop < pane.scrollTop + 24 || row.offsetTop > pane.scrollTop + pane.clientHeight - 20)) {
    pane.scrollTop = row.offsetTop - pane.clientHeight / 2;
  }
}
