// A run's measurements, and the five charts that show them.

import { lineChart, smooth, zoomTo } from "./chart.js";
import { compact, count, gibibytes, number, scientific } from "./format.js";

// The order of each row's numbers in the server's answer.
const COLUMNS = ["step", "loss", "memory_bytes", "learning_rate", "grad_norm", "tokens_per_second"];
const SMALL_CHARTS = {
  memory_bytes: { tick: number, value: gibibytes },
  learning_rate: { tick: scientific, value: scientific },
  grad_norm: { tick: compact, value: number },
  tokens_per_second: { tick: compact, value: count },
};

function plotted(name, value) {
  if (!Number.isFinite(value)) return null;
  return name === "memory_bytes" ? value / 2 ** 30 : value;
}

/** A run's measurements, as an array for each of COLUMNS. */
export async function readColumns(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error("The charts could not be loaded. Reload the page.");
  const numbers = new Float32Array(await response.arrayBuffer());
  const columns = {};
  COLUMNS.forEach((name, offset) => {
    const column = (columns[name] = []);
    for (let index = offset; index < numbers.length; index += COLUMNS.length) {
      column.push(plotted(name, numbers[index]));
    }
  });
  return columns;
}

/** At the slider's end the average spans a tenth of the run, however long that is. */
export const smoothingSpan = (steps, slider) => Math.max(steps / 10, 12) ** Number(slider.value);

export class Curves {
  // Every column starts with step 0, which has only a held-out loss.
  #columns = Object.fromEntries(COLUMNS.map((name) => [name, [name === "step" ? 0 : null]]));
  #heldOut = new Map();
  #plots = {};
  #slider;

  constructor(section) {
    const lastStep = () => this.#columns.step.at(-1);
    const figure = (name) => section.querySelector(`[data-chart="${name}"]`);

    this.#plots.loss = lineChart(figure("loss"), {
      styles: ["faint", "main", "marks"],
      tick: number,
      describe: (index) => this.#describeLoss(index),
      lastStep,
    });
    for (const [name, { tick, value }] of Object.entries(SMALL_CHARTS)) {
      const describe = (index) => {
        const measured = this.#columns[name].at(index ?? -1);
        return measured == null ? "" : value(measured);
      };
      this.#plots[name] = lineChart(figure(name), { styles: ["main"], tick, describe, lastStep });
    }

    this.#slider = section.querySelector("#smoothing");
    this.#slider.addEventListener("input", () => this.#drawLoss());
    const reset = section.querySelector("#reset-zoom");
    reset.addEventListener("click", () => zoomTo(null));
    document.addEventListener("zoom", ({ detail }) => (reset.disabled = !detail));
  }

  async load(url) {
    const loaded = await readColumns(url);
    for (const name of COLUMNS) this.#columns[name] = this.#columns[name].concat(loaded[name]);
  }

  addMetric(metric) {
    // The stream may repeat steps that `load` already brought.
    this.#dropAfter(metric.step - 1);
    for (const name of COLUMNS) this.#columns[name].push(plotted(name, metric[name]));
  }

  addEvaluation({ step, loss }) {
    this.#heldOut.set(step, loss);
  }

  rewind({ step }) {
    this.#dropAfter(step);
    for (const later of this.#heldOut.keys()) if (later > step) this.#heldOut.delete(later);
  }

  draw() {
    this.#drawLoss();
    for (const name in SMALL_CHARTS) this.#plots[name].setData([this.#columns.step, this.#columns[name]]);
  }

  #drawLoss() {
    const { step, loss } = this.#columns;
    const span = smoothingSpan(step.length, this.#slider);
    const heldOut = step.map((at) => this.#heldOut.get(at) ?? null);
    this.#plots.loss.setData([step, loss, smooth(loss, span), heldOut]);
  }

  #dropAfter(step) {
    const kept = this.#columns.step.findLastIndex((at) => at <= step) + 1;
    for (const column of Object.values(this.#columns)) column.length = kept;
  }

  #describeLoss(index) {
    const step = this.#columns.step.at(index ?? -1) ?? 0;
    const loss = this.#columns.loss.at(index ?? -1);
    const known = [];
    if (loss != null) known.push(`loss ${number(loss)}`);
    if (this.#heldOut.has(step)) known.push(`held-out ${number(this.#heldOut.get(step))}`);
    return known.length ? `Step ${count(step)}: ${known.join(", ")}` : "";
  }
}
