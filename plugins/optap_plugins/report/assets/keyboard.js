// The keyboard: a cursor in each chart, and one tab stop for each table.

const MOVES = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };
const CHART_KEYS = "Arrows move, Enter opens. Shift+arrows and then Enter zoom in, and Escape zooms out.";
const moved = (place, by, count) => Math.min(Math.max(place + by, 0), count - 1);

// A chart's `cells` are what its cursor moves over: `columns` by `rows` of them, the row to `start` in, the
// `point` of a cell as Plotly would report it, and the ranges of x and y that a cell `spans`.

function gridCells(xEdges, yEdges, start) {
  return {
    columns: xEdges.length - 1,
    rows: yEdges.length - 1,
    start: Math.max(start, 0),
    point: (column, row) => ({ pointNumber: [row, column] }),
    spans: (column, row) => [xEdges.slice(column, column + 2), yEdges.slice(row, row + 2)],
  };
}

/** One row of `points`, each with its `x`. */
function pointCells(points) {
  points.sort((a, b) => a.x - b.x);
  const half = (points.at(-1)?.x - points[0]?.x) / (4 * points.length) || 0.1;
  const spans = (column) => [[points[column].x - half, points[column].x + half]];
  return { columns: points.length, rows: 1, start: 0, point: (column) => points[column], spans };
}

function connectChartKeys(target) {
  Object.assign(target, { tabIndex: 0, role: "application", ariaDescription: CHART_KEYS });
  let [cursor, anchor] = [null, null];
  // The ranges of x and y from the anchor to the cursor. A chart of points has none of y.
  const ranges = () => {
    const ends = [cursor, anchor ?? cursor].map((cell) => target.handlers.cells.spans(...cell));
    return ends[0].map((_, side) => extent(ends.flatMap((spans) => spans[side])));
  };
  const fit = () => {
    const { columns, rows, start } = target.handlers.cells;
    const inside = (cell) => cell && [moved(cell[0], 0, columns), moved(cell[1], 0, rows)];
    [cursor, anchor] = [inside(cursor ?? [0, start]), inside(anchor)];
    return columns > 0;
  };
  const show = (hint) => {
    if (!target.isConnected || document.activeElement !== target || !fit()) return;
    const { describe, cells } = target.handlers;
    showCursor(target, ranges(), [describe(cells.point(...cursor)), hint].filter(Boolean).join("\n"));
  };
  target.onfocus = () => target.matches(":focus-visible") && show(CHART_KEYS);
  target.onblur = () => ((anchor = null), hideCursor());
  target.onkeydown = (event) => {
    const { cells, choose, zoom, unzoom } = target.handlers;
    const { key } = event;
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const across = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[key];
    if (key === "Escape") {
      if (!anchor) unzoom?.();
      anchor = null;
    } else if (!fit()) return;
    else if (across || key in MOVES) {
      anchor = event.shiftKey && zoom ? (anchor ?? cursor) : null;
      const [column, row] = cursor;
      const isAcross = across || cells.rows === 1;
      cursor = isAcross ? [moved(column, across ?? MOVES[key], cells.columns), row] : [column, moved(row, MOVES[key], cells.rows)];
    } else if (key === "Enter" && anchor) {
      // A direction in which the cursor has not moved stays whole, as in a drag along one axis.
      const [x, y] = ranges().map((range, side) => (cursor[side] !== anchor[side] ? range : null));
      [cursor, anchor] = [null, null];
      if (x || y) zoom(x, y);
    } else if (key === "Enter") choose?.(cells.point(...cursor));
    else return;
    event.preventDefault();
    show();
  };
}

function showCursor(target, [x, y], text) {
  const area = target.querySelector(".nsewdrag").getBoundingClientRect();
  const shares = (range, [from, to]) => extent(range.map((end) => Math.min(Math.max((end - from) / (to - from), 0), 1)));
  const [left, right] = shares(x, target.layout.xaxis.range).map((share) => area.left + share * area.width);
  const [bottom, top] = (y ? shares(y, target.layout.yaxis.range) : [0, 1]).map((share) => area.bottom - share * area.height);
  const box = { left: left + scrollX, top: top + scrollY, width: right - left, height: bottom - top };
  for (const [name, pixels] of Object.entries(box)) byId("cursor").style[name] = `${pixels}px`;
  byId("cursor").hidden = false;
  showTooltip(text, { clientX: right, clientY: y ? bottom : top });
}

function hideCursor() {
  byId("cursor").hidden = true;
  showTooltip();
}

/** Make `stop` the one place in `table` at which Tab arrives. */
function setTabStop(table, stop) {
  for (const other of table.querySelectorAll('[tabindex="0"]')) other.tabIndex = -1;
  stop.tabIndex = 0;
}

function connectTableKeys() {
  byId("tree").onkeydown = treeKey;
  byId("tree").addEventListener("focusin", ({ target }) => setTabStop(byId("tree"), target));
  for (const pane of document.querySelectorAll(".rows")) {
    const links = [...pane.querySelectorAll("a")];
    if (!links.length) continue;
    for (const stop of [pane, ...links]) stop.tabIndex = -1;
    setTabStop(pane, links[0]);
    pane.addEventListener("focusin", ({ target }) => target !== pane && setTabStop(pane, target));
    pane.onkeydown = (event) => {
      if (!(event.key in MOVES) || event.altKey) return;
      event.preventDefault();
      links[moved(links.indexOf(event.target), MOVES[event.key], links.length)].focus();
    };
  }
}

/** Run `redraw`, and give the focus back to the element that replaces the focused one: that with its `data-key`. */
function keepingFocus(redraw) {
  const focused = document.activeElement;
  redraw();
  if (focused?.dataset.key && !focused.isConnected) {
    const heir = [...document.querySelectorAll("[data-key]")].find((one) => one.dataset.key === focused.dataset.key);
    (heir ?? byId("operator-name")).focus({ preventScroll: true });
  }
}
