// A run's measurements, in the charts that its page lists.

import { extremes, lineChart, orNull, smooth, zoomTo } from "./chart.js";
import { compact, count, gibibytes, number, percent, scientific } from "./format.js";

const UNITS = {
  number: { tick: (value) => (Math.abs(value) < 1e3 ? number(value) : compact(value)), value: number },
  share: { tick: percent, value: percent },
  count: { tick: compact, value: count },
  scientific: { tick: scientific, value: scientific },
  bytes: { tick: number, value: gibibytes },
};
const ONE_REWARD = "rewards.";

const finite = (value) => (Number.isFinite(value) ? value : NaN);
const scaleOf = (key) => (key === "memory_bytes" ? 2 ** -30 : 1);

/** A run's measurements, as an array for the step and for each of its charts. Step 0 comes first, and is empty. */
export async function readColumns(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error("The charts could not be loaded. Reload the page.");
  const keys = JSON.parse(response.headers.get("X-Columns"));
  const numbers = new Float32Array(await response.arrayBuffer());
  const columns = {};
  keys.forEach((key, offset) => {
    const column = (columns[key] = new Array(numbers.length / keys.length + 1).fill(key === "step" ? 0 : NaN));
    const scale = scaleOf(key);
    for (let row = 1; row < column.length; row++) column[row] = finite(numbers[(row - 1) * keys.length + offset]) * scale;
  });
  return columns;
}

/** At the slider's end the average spans a tenth of the run, however long that is. */
export const smoothingSpan = (steps, slider) => Math.max(steps / 10, 12) ** Number(slider.value);

export class Curves {
  // Every column starts with step 0, which has only held-out figures.
  #columns = { step: [0] };
  #evaluations = new Map();
  #charts;
  #slider;

  constructor(section) {
    const figures = [...section.querySelectorAll("[data-chart]")];
    this.#charts = figures.map((figure, position) => {
      const { chart: key, unit, heldOut, smoothed } = figure.dataset;
      const chart = { key, heldOut, smoothed, name: position ? "" : key, drawn: [], ...UNITS[unit] };
      this.#columns[key] = [NaN];
      chart.plot = lineChart(figure, {
        styles: [...(smoothed ? ["faint"] : []), "main", ...(heldOut ? ["marks"] : [])],
        tick: chart.tick,
        describe: (index) => this.#describe(chart, chart.drawn[index] ?? -1),
        lastStep: () => this.#columns.step.at(-1),
      });
      return chart;
    });

    this.#slider = section.querySelector("#smoothing");
    this.#slider.addEventListener("input", () => this.draw());
    const reset = section.querySelector("#reset-zoom");
    reset.addEventListener("click", () => zoomTo(null));
    document.addEventListener("zoom", ({ detail }) => ((reset.disabled = !detail), this.draw()));
  }

  async load(url) {
    Object.assign(this.#columns, await readColumns(url));
  }

  addMetric(metric) {
    // The stream may repeat steps that `load` already brought.
    this.#dropAfter(metric.step - 1);
    for (const [key, column] of Object.entries(this.#columns)) {
      const value = key.startsWith(ONE_REWARD) ? metric.rewards?.[key.slice(ONE_REWARD.length)] : metric[key];
      column.push(finite(value) * scaleOf(key));
    }
  }

  addEvaluation(evaluation) {
    this.#evaluations.set(evaluation.step, evaluation);
  }

  rewind({ step }) {
    this.#dropAfter(step);
    for (const later of this.#evaluations.keys()) if (later > step) this.#evaluations.delete(later);
  }

  draw() {
    const { step } = this.#columns;
    const span = smoothingSpan(step.length, this.#slider);
    const evaluated = [];
    for (let at = 0; at < step.length; at++) if (this.#evaluations.has(step[at])) evaluated.push(at);
    for (const chart of this.#charts) {
      const values = this.#columns[chart.key];
      chart.drawn = [...new Set([...extremes(step, values), ...(chart.heldOut ? evaluated : [])])].sort((a, b) => a - b);
      const whole = [step, values, ...(chart.smoothed ? [smooth(values, span)] : [])];
      const lines = whole.map((line) => chart.drawn.map((at) => orNull(line[at])));
      if (chart.heldOut) lines.push(lines[0].map((at) => this.#evaluations.get(at)?.[chart.heldOut] ?? null));
      chart.plot.setData(lines);
    }
  }

  #dropAfter(step) {
    const kept = this.#columns.step.findLastIndex((at) => at <= step) + 1;
    for (const column of Object.values(this.#columns)) column.length = kept;
  }

  /** Only the main chart has a `name`, and room for the step. */
  #describe({ key, name, heldOut, value }, index) {
    const step = this.#columns.step.at(index) ?? 0;
    const figures = [[name, this.#columns[key].at(index)], ["held-out", this.#evaluations.get(step)?.[heldOut]]];
    const known = figures.filter(([, figure]) => Number.isFinite(figure)).map(([word, figure]) => `${word} ${value(figure)}`.trim());
    return (name && known.length ? `Step ${count(step)}: ` : "") + known.join(", ");
  }
}
