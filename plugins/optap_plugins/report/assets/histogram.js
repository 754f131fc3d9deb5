// One operator's magnitudes, against the range of a number format.

/** Those of the table in view, or else of another entry of its run for the same tensor. */
function snapshots() {
  if (view.about !== null) return undefined;
  const { run, tensor } = currentTable() ?? {};
  const alike = data.tableOrder.filter((i) => data.tables[i].run === run && data.tables[i].tensor === tensor);
  return [view.table, ...alike].map((table) => data.histograms[`${table} ${view.operator}`]).find(Boolean);
}

const selectedSnapshots = () => (snapshots() ?? []).filter(([step]) => isStepSelected(step));
const currentFormat = () => data.formats[view.format];

function whyNoHistogram() {
  if (snapshots()) return "The page has no histogram of the selected steps. optap report --start and --stop keep all of a stretch.";
  const run = view.about ?? currentTable()?.run;
  const hasOthers = Object.keys(data.histograms).some((key) => data.tables[parseInt(key)].run === run);
  if (hasOthers && data.lacks_histograms) return "This histogram was not recorded, or did not fit the page. optap report --select makes room.";
  const lack = hasOthers ? "No histogram of this tensor was recorded." : "This run recorded no histograms.";
  return `${lack} To get them, run again with an entry such as {use: stats, stats: [amax, histogram]}${hasOthers ? " that selects it" : ""}.`;
}

/** The place in `kept` of the step that the reader asked for, or else of the peak, and a notice if it is missing. */
function wantedSnapshot(kept) {
  const isAsked = view.step !== null && isStepSelected(view.step);
  const peak = isAsked ? undefined : peakOf(currentColumn(), view.operator);
  const { step, variant } = isAsked ? view : (peak ?? {});
  if (step === undefined) return [kept.length - 1, ""];
  const distances = kept.map((one) => Math.abs(one[0] - step) + (variant === null || one[1] === variant ? 0 : 0.5));
  const [least] = extent(distances);
  const notice =
    `The page has no histogram of step ${step}${aside(variant)}${isAsked ? "" : `, the peak of ${currentColumn().name}`}, ` +
    `so this is the nearest. If it was recorded, optap report --start ${step} --stop ${step} shows it.`;
  return [distances.indexOf(least), least ? notice : ""];
}

function drawHistogram() {
  const kept = selectedSnapshots();
  byId("histogram-controls").hidden = byId("histogram").hidden = !kept.length;
  if (!kept.length) {
    byId("histogram-notice").textContent = "";
    byId("histogram-caption").textContent = whyNoHistogram();
    return;
  }
  const [place, notice] = wantedSnapshot(kept);
  const [step, variant, exactAmax, first, counts, uncounted = { nan: "unknown", inf: "unknown" }] = kept[place];
  byId("histogram-notice").textContent = notice;
  Object.assign(byId("snapshot"), { max: kept.length - 1, value: place, hidden: kept.length < 2 });
  byId("snapshot").ariaValueText = byId("snapshot-label").textContent = `step ${step}${aside(variant)}`;
  const total = counts.reduce((sum, count) => sum + count, 0);
  byId("histogram").hidden = !total;
  if (!total) {
    byId("histogram-caption").textContent = `The tensor has no finite value other than zero. ${uncountedWords(uncounted)}`.trim();
    return;
  }

  const format = currentFormat();
  const isScaled = view.scaled;
  const amax = exactAmax ?? 2 ** (first + counts.length);
  const scale = format && isScaled ? amax / format.largest : 1;
  // Binary exponents from here on. Up to half the smallest number, a value rounds to zero.
  const limits = format ? [format.smallest / 2, format.normal, format.largest] : [0, 0, Infinity];
  const [zero, normal, largest] = limits.map((limit) => Math.log2(limit * scale));
  const exponents = counts.map((_, i) => first + i);
  const share = (isIn) => (100 * counts.reduce((sum, n, i) => sum + (isIn(first + i) ? n : 0), 0)) / total;
  const isLost = (exponent) => exponent + 1 <= zero || (!isScaled && exponent > largest);
  const isAtRisk = (exponent) => exponent < zero || (!isScaled && exponent + 1 > largest);

  // One range for all steps, so that the slider shows the bars move. A far limit may be out of view.
  const low = Math.min(...kept.filter((one) => one[4].length).map((one) => one[3]));
  const high = Math.max(...kept.filter((one) => one[4].length).map((one) => one[3] + one[4].length));
  const range = [
    (zero < low - 16 ? low : Math.min(low, zero)) - 2,
    (largest > high + 16 ? high : Math.max(high, largest)) + 2,
  ];
  const stride = Math.ceil((range[1] - range[0]) * Math.log10(2) / 8);
  const powers = [];
  for (let power = Math.ceil(range[0] * Math.log10(2)); power * Math.log2(10) < range[1]; power += stride) {
    powers.push(power);
  }
  const top = isScaled ? first + counts.length : largest; // with a scale, all of the last bar fits
  const bands = !format ? [] : [
    ["rounds to zero", -Infinity, zero, "fault"],
    ["subnormal", zero, format.normal > format.smallest ? normal : zero, "warning"],
    [format.name, format.normal > format.smallest ? normal : zero, top, "fine"],
    ["too large", top, isScaled ? top : Infinity, "fault"],
  ]
    .map(([name, from, to, colour]) => ({ name, x0: Math.max(from, range[0]), x1: Math.min(to, range[1]), colour }))
    .filter(({ x0, x1 }) => x1 > x0);
  const colour = (exponent) => (isLost(exponent) ? themed("fault") : isAtRisk(exponent) ? SERIES[1] : SERIES[0]);
  draw(
    byId("histogram"),
    [
      {
        type: "bar",
        x: exponents.map((exponent) => exponent + 0.5),
        y: counts.map((count) => count || null),
        width: 0.88,
        marker: { color: exponents.map(colour) },
      },
    ],
    {
      height: 210,
      margin: { l: 8, r: 8, t: 20, b: 8 },
      xaxis: axis({
        range,
        fixedrange: true,
        showgrid: false,
        tickvals: powers.map((power) => power * Math.log2(10)),
        ticktext: powers.map((power) => (Math.abs(power) < 3 ? String(10 ** power) : `1e${power}`)),
      }),
      // On a linear axis, the few outliers that set the scale would not show.
      yaxis: axis({ ...titled("elements"), ...logAxis(1, Math.max(...counts, 100)), range: [-0.3, Math.log10(Math.max(...counts)) + 0.3], fixedrange: true }),
      shapes: bands.map(({ x0, x1, colour }) => (
        { type: "rect", x0, x1, y0: 0, y1: 1, yref: "paper", layer: "below", line: { width: 0 }, fillcolor: themed(colour), opacity: 0.1 }
      )),
      annotations: bands
        .filter(({ name, x0, x1 }) => ((x1 - x0) / (range[1] - range[0])) * byId("operator").clientWidth > 6 * name.length)
        .map(({ name, x0, x1, colour }) => (
          { text: plain(name), x: (x0 + x1) / 2, y: 1, yref: "paper", yanchor: "bottom", showarrow: false, font: { color: themed(colour) } }
        )),
    },
    {
      describe: ({ pointNumber: i }) =>
        `${figure(2 ** exponents[i])} to ${figure(2 ** (exponents[i] + 1))}\n${counted(counts[i], "element")}`,
      cells: pointCells(exponents.map((exponent, i) => ({ x: exponent + 0.5, pointNumber: i }))),
    },
  );

  // A limit cuts through a bar, so a share is known only between two bounds.
  const between = (least, most) => {
    const [from, to] = [least, most].map((percent) => figure(Number(percent.toPrecision(3))));
    return !most ? "none" : from === to ? `${from}%` : `${from}% to ${to}%`;
  };
  const unsure = isScaled && exactAmax === null ? 1 : 0;
  const lost = between(share((e) => e + 1 <= zero - unsure), share((e) => e < zero));
  const over = between(share((e) => e > largest), share((e) => e + 1 > largest && amax > format?.largest));
  const elements = counted(total, `${uncounted.nan || uncounted.inf ? "finite " : ""}non-zero element`);
  // "None are too large" would be untrue of a tensor that holds an infinity, or may.
  const tooLarge = isScaled || (uncounted.inf && over === "none") ? "" : `, and ${over} are too large`;
  const isInfinite = uncounted.inf && uncounted.inf !== "unknown";
  byId("histogram-caption").textContent = [
    format && `In ${format.name} ${isScaled ? "with one scale for the tensor" : "without a scale"},`,
    format && `${lost} of the ${elements} round to zero${tooLarge}.`,
    uncountedWords(uncounted),
    format && isScaled && isInfinite && "The scale here fits the finite elements: one from the amax would be infinite.",
    format && isScaled && format.scaling === "block" && "Its scales for each row or block usually lose far fewer.",
  ]
    .filter(Boolean)
    .join(" ");
}

/** What the bars leave out. Each is a count, "some" or "unknown", as histograms.py gives it. */
function uncountedWords({ nan, inf }) {
  const words = (amount, noun, some) => (amount === "some" ? some : typeof amount === "number" && counted(amount, noun));
  const infinite = words(inf, "infinite element", "infinite elements");
  const nans = words(nan, "NaN", "NaN");
  const unknown = [inf === "unknown" && "infinities", nan === "unknown" && "NaN"].filter(Boolean);
  return [
    infinite && `It holds ${infinite}, too large for any format and in no bar.`,
    nans && `It holds ${nans}, in no bar.`,
    unknown.length && `No bar counts ${unknown.join(" or ")}, and the record does not tell whether it holds any.`,
  ]
    .filter(Boolean)
    .join(" ");
}
