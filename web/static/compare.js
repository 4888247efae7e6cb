// Overlays the curves of the runs in the table, whose rows are the legend.

import { colour, lineChart, orNull, smooth, zoomTo } from "./chart.js";
import { readColumns, smoothingSpan } from "./curves.js";
import { count, number } from "./format.js";
import { showTrouble } from "./trouble.js";

// base.css has --series-0 and so on. Runs beyond them are dashed.
const COLOURS = 8;

const rows = [...document.querySelectorAll("[data-curves]")];
const slider = document.querySelector("#smoothing");
const reset = document.querySelector("#reset-zoom");

const styles = rows.map((row, index) => {
  const name = `--series-${index % COLOURS}`;
  const dashed = Math.floor(index / COLOURS) % 2 === 1;
  const key = row.querySelector(".series");
  key.style.color = `var(${name})`;
  key.classList.toggle("dashed", dashed);
  return { stroke: colour(name), width: 1.75, dash: dashed ? [6, 4] : [], points: { show: false } };
});

const runs = await Promise.all(
  rows.map(async ({ dataset }) => {
    const nothing = { step: [] };
    const columns = await readColumns(dataset.curves).catch((error) => (showTrouble(error.message), nothing));
    const evaluations = new Map(JSON.parse(dataset.evaluations).map(({ step, loss }) => [step, loss]));
    return { ...columns, heldOut: [[...evaluations.keys()], [...evaluations.values()]] };
  }),
);
const lastStep = Math.max(...runs.map(({ step }) => step.at(-1) ?? 0));

/** The values under the cursor go into the table, beside each run's name. */
function chart(key, title, styles) {
  let plot = null;
  const figure = document.querySelector(`[data-chart="${key}"]`);
  if (!figure) return null;
  const places = rows.map((row) => row.querySelector(".values").appendChild(document.createElement("span")));
  const describe = (index) => {
    const [step, ...values] = index === null || !plot ? [] : plot.data.map((column) => column[index]);
    places.forEach((place, run) => {
      place.textContent = values[run] == null ? "" : `${title} ${number(values[run])} at step ${count(step)}. `;
    });
    return step === undefined ? "" : `Step ${count(step)}`;
  };
  plot = lineChart(figure, { styles, tick: number, describe, lastStep: () => lastStep });
  return plot;
}

const marked = styles.map((style) => ({ ...style, points: { show: true, size: 6, fill: style.stroke } }));
chart("held-out", "Held-out", marked)?.setData(uPlot.join(runs.map((run) => run.heldOut)));

const plots = { loss: chart("loss", "Loss", styles), reward: chart("reward", "Reward", styles) };
function draw() {
  const span = smoothingSpan(lastStep, slider);
  for (const [key, plot] of Object.entries(plots)) {
    plot?.setData(uPlot.join(runs.map((run) => (run[key] ? [run.step, smooth(run[key], span).map(orNull)] : [[], []]))));
  }
}
draw();

slider.addEventListener("input", draw);
reset.addEventListener("click", () => zoomTo(null));
document.addEventListener("zoom", ({ detail }) => (reset.disabled = !detail));
