// One operator's magnitudes, against the range of a number format.

/** Those of the table in view, or else of another entry of its run for the same tensor. */
function snapshots() {
  const { run, tensor } = data.tables[state.table] ?? {};
  const alike = data.tableOrder.filter((i) => data.tables[i].run === run && data.tables[i].tensor === tensor);
  return [state.table, ...alike].map((table) => data.histograms[`${table} ${state.operator}`]).find(Boolean);
}

const currentFormat = () => data.formats[byId("format").selectedIndex];

function resetHistogram(step) {
  const kept = snapshots() ?? [];
  const slider = Object.assign(byId("snapshot"), { max: kept.length - 1, hidden: kept.length < 2 });
  const wanted = kept.findIndex((snapshot) => snapshot[0] === step);
  slider.value = wanted < 0 ? kept.length - 1 : wanted;
  drawHistogram();
}

function drawHistogram() {
  const kept = snapshots();
  byId("histogram-panel").hidden = !kept;
  if (!kept) return;
  const [step, variant, exactAmax, first, counts] = kept[byId("snapshot").value];
  byId("snapshot-label").textContent = `step ${step}${aside(variant)}`;
  const total = counts.reduce((sum, count) => sum + count, 0);
  byId("histogram").hidden = !total;
  if (!total) {
    byId("histogram-caption").textContent = "The tensor has no finite value other than zero.";
    return;
  }

  const format = currentFormat();
  const isScaled = byId("scaled").checked;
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
        showgrid: false,
        tickvals: powers.map((power) => power * Math.log2(10)),
        ticktext: powers.map((power) => (Math.abs(power) < 3 ? String(10 ** power) : `1e${power}`)),
      }),
      // On a linear axis, the few outliers that set the scale would not show.
      yaxis: axis({ ...titled("elements"), ...logAxis(1, Math.max(...counts, 100)), range: [-0.3, Math.log10(Math.max(...counts)) + 0.3] }),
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
  byId("histogram-caption").textContent = !format ? "" : [
    `In ${format.name} ${isScaled ? "with one scale for the tensor" : "without a scale"},`,
    `${lost} of the ${counted(total, "non-zero element")} round to zero${isScaled ? "." : `, and ${over} are too large.`}`,
    isScaled && format.scaling === "block" ? "Its scales for each row or block usually lose far fewer." : "",
  ].join(" ");
}
