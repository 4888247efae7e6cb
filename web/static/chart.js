// A line chart over training steps. Charts on a page share their cursor and their zoom.

import { compact, count } from "./format.js";

// About one for each pixel of the widest chart.
const STRETCHES = 1200;

const charts = new Set();
// The steps that the user zoomed to, or null for the whole run.
let zoom = null;

export const colour = (name, alpha = "") => () =>
  getComputedStyle(document.documentElement).getPropertyValue(name) + alpha;

function redrawAll() {
  for (const { plot } of charts) plot.redraw(true, true);
}
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawAll);
document.fonts.addEventListener("loadingdone", redrawAll);

export function zoomTo(range) {
  zoom = range;
  for (const chart of charts) chart.setData(chart.data);
  document.dispatchEvent(new CustomEvent("zoom", { detail: range }));
}

/** uPlot wants null for a gap. Until then a gap is NaN, because arrays of numbers alone are far quicker. */
export const orNull = (value) => (Number.isNaN(value) ? null : value);

/** The positions worth drawing: the lowest and the highest of each short stretch in view, so no spike is lost. */
export function extremes(steps, values) {
  const first = zoom ? Math.max(steps.findLastIndex((step) => step < zoom[0]), 0) : 0;
  const last = Math.min(zoom ? steps.findLastIndex((step) => step <= zoom[1]) + 1 : Infinity, steps.length - 1);
  const stretch = Math.ceil((last - first + 1) / STRETCHES);
  const kept = new Set([first, last]);
  for (let start = first; start <= last; start += stretch) {
    let [low, high] = [start, start];
    for (let at = start + 1; at < start + stretch && at <= last; at++) {
      if (values[at] < values[low] || Number.isNaN(values[low])) low = at;
      if (values[at] > values[high] || Number.isNaN(values[high])) high = at;
    }
    kept.add(low).add(high);
  }
  return kept;
}

/** A moving average, corrected so that its start is not pulled towards zero. Gaps stay gaps. */
export function smooth(values, span) {
  const keep = 1 - 1 / span;
  let sum = 0;
  let weight = 0;
  const means = values.slice();
  for (let at = 0; at < values.length; at++) {
    if (Number.isNaN(values[at])) continue;
    sum = sum * keep + values[at];
    weight = weight * keep + 1;
    means[at] = sum / weight;
  }
  return means;
}

const STYLES = {
  main: { stroke: colour("--curve"), width: 1.75, points: { show: (plot) => plot.data[0].length < 4 } },
  faint: { stroke: colour("--curve", "45"), width: 1, points: { show: false } },
  marks: {
    stroke: colour("--contrast"),
    width: 1.5,
    dash: [5, 4],
    points: { show: true, size: 6, fill: colour("--contrast") },
  },
};

function axis(options) {
  return {
    stroke: colour("--muted"),
    font: `11px ${getComputedStyle(document.body).fontFamily}`,
    grid: { stroke: colour("--line"), width: 1 },
    ticks: { show: false },
    ...options,
  };
}

/** The data's own range with a margin, which does not cross zero if the data does not. */
function fitted(_, min, max) {
  if (min == null) return [0, 1];
  // On a narrower axis, noise would look like a trend and the ticks would all read alike.
  const narrowest = 0.05 * Math.abs(max);
  const margin = Math.max(0.08 * (max - min), (narrowest - (max - min)) / 2) || 0.08;
  return [min < 0 ? min - margin : Math.max(min - margin, 0), max + margin];
}

const fittedLog = (_, min, max) => (min == null ? [0.1, 1] : [min / 1.15, max * 1.15]);

/** Round values that lie about evenly on a log axis. */
function logSplits(plot, _, min, max) {
  const most = Math.max(plot.height / 40, 3);
  const [low, high] = [Math.floor(Math.log10(min)), Math.ceil(Math.log10(max))];
  const powers = Array.from({ length: high - low + 1 }, (_, at) => low + at);
  const within = (units) => powers.flatMap((power) => units.map((unit) => Number(`${unit}e${power}`))).filter((value) => value >= min && value <= max);
  const choices = [[1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 9], [1, 2, 3, 5], [1, 2, 5], [1, 3], [1]].map(within);
  const splits = choices.find((one) => one.length <= most) ?? choices.at(-1);
  return splits.filter((_, at) => at % Math.ceil(splits.length / most) === 0);
}

/**
 * Draws into a <figure> that holds a `.plot`, a `.reading` and a `.log-scale` button.
 * `styles` has each line's look, by name or as uPlot's options; `describe(index)` words the values at a point, or the latest for null.
 */
export function lineChart(figure, { styles, tick, describe, lastStep }) {
  const box = figure.querySelector(".plot");
  const reading = figure.querySelector(".reading");
  const logButton = figure.querySelector(".log-scale");
  // A chart in a closed tab has no size, and uPlot needs one.
  const size = () => ({ width: box.clientWidth || 400, height: box.clientHeight || 200 });
  const read = (plot) => (reading.textContent = describe(plot.cursor.left >= 0 ? underCursor(plot) : null));
  const isBlank = (line) => line.every((value) => value == null);
  const markIfEmpty = ({ data }) => zoom || box.classList.toggle("waiting", !lastStep() || data.slice(1).every(isBlank));
  let logarithmic = false;

  const options = () => ({
    ...size(),
    padding: [8, 16, 0, 0],
    legend: { show: false },
    cursor: {
      y: false,
      sync: { key: "steps" },
      drag: { setScale: false },
      bind: { dblclick: () => () => zoomTo(null) },
    },
    scales: {
      x: { time: false, range: () => zoom ?? [0, Math.max(lastStep(), 1)] },
      y: logarithmic ? { distr: 3, range: fittedLog } : { range: fitted },
    },
    axes: [
      axis({
        size: 26,
        grid: { show: false },
        incrs: [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) => [1, 2, 5].map((unit) => unit * 10 ** power)),
        values: (_, steps) => steps.map((step) => (step < 1e4 || zoom ? count(step) : compact(step))),
        space: 60,
      }),
      axis({
        size: 50,
        space: box.matches(".tall") ? 40 : 24,
        values: (_, values) => values.map(tick),
        ...(logarithmic ? { splits: logSplits, filter: (_, splits) => splits } : {}),
      }),
    ],
    series: [{}, ...styles.map((style) => ({ spanGaps: true, pxAlign: 0, ...(STYLES[style] ?? style) }))],
    hooks: { setCursor: [read], setData: [read, markIfEmpty], setSelect: [zoomToSelection] },
  });

  const nothing = [[], ...styles.map(() => [])];
  const chart = {
    data: nothing,
    plot: new uPlot(options(), nothing, box),
    setData(data) {
      chart.data = data;
      const [steps, ...lines] = data;
      // A log scale has no place for a zero, which becomes a gap. It would hide too much of a chart that goes below.
      logButton.disabled = lines.some((line) => line.some((value) => value < 0)) || !lines.some((line) => line.some((value) => value > 0));
      if (logarithmic && logButton.disabled) return setScale(false);
      chart.plot.setData(logarithmic ? [steps, ...lines.map((line) => line.map((value) => value || null))] : data);
    },
  };

  // uPlot fixes a scale's kind when a plot is made.
  function setScale(isLog) {
    logarithmic = isLog;
    logButton.setAttribute("aria-pressed", isLog);
    chart.plot.destroy();
    chart.plot = new uPlot(options(), nothing, box);
    chart.setData(chart.data);
  }

  logButton.addEventListener("click", () => setScale(!logarithmic));
  new ResizeObserver(() => chart.plot.setSize(size())).observe(box);
  box.addEventListener("keydown", (event) => onKey(chart.plot, event));
  box.addEventListener("blur", () => chart.plot.setCursor({ left: -10, top: -10 }, true, true));
  charts.add(chart);
  return chart;
}

/** Of the points that share the cursor's pixel, the highest, so that a spike can be read. */
function underCursor(plot) {
  const { left, idx } = plot.cursor;
  const height = (at) => Math.max(...plot.data.slice(1).map((line) => line[at] ?? -Infinity));
  let highest = idx;
  for (let at = plot.posToIdx(left - 0.5); at <= plot.posToIdx(left + 0.5); at++) {
    if (height(at) > height(highest)) highest = at;
  }
  return highest;
}

function zoomToSelection(plot) {
  const { left, width } = plot.select;
  if (width < 4) return;
  const range = [Math.floor(plot.posToVal(left, "x")), Math.ceil(plot.posToVal(left + width, "x"))];
  for (const other of charts) other.plot.setSelect({ width: 0, height: 0 }, false);
  zoomTo(range);
}

function onKey(plot, event) {
  const { min, max } = plot.scales.x;
  const here = plot.cursor.left >= 0 ? Math.round(plot.posToVal(plot.cursor.left, "x")) : plot.data[0].at(-1);
  const moveTo = (step) =>
    plot.setCursor({ left: plot.valToPos(Math.min(Math.max(step, min), max), "x"), top: 1 }, true, true);
  const stride = Math.ceil((max - min) / 100);
  const reach = Math.ceil((max - min) / 4);
  const action = {
    ArrowLeft: () => moveTo(here - stride),
    ArrowRight: () => moveTo(here + stride),
    "+": () => zoomTo([Math.max(here - reach, 0), here + reach]),
    "-": () => zoomTo(null),
  }[event.key];
  if (!action || here === undefined || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
}
