// Elements and charts. Strings only ever become text nodes, so a name cannot become markup.

import { count, exact, rounded } from "./words.js";

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const $ = (id) => document.getElementById(id);
export const note = (text) => element("span", { className: "note" }, text);
export const badge = (text, kind = "") => element("span", { className: `badge ${kind}` }, text);
export const problem = (text) => element("p", { className: "problem", role: "alert" }, text);
export const cell = (...children) => element("td", {}, ...children);

// On a phone there are no column heads, so each number shows its own label.
export function numberCell(label, text) {
  const node = element("td", { className: "number" }, text);
  node.dataset.label = label;
  return node;
}

// The button lets the keyboard choose a row; its click reaches the row. By its id, it gets the focus back when redrawn.
export function choosableRow({ id, label, current, onclick }, extras, ...cells) {
  const first = cell(element("button", { id, className: "plain" }, label), ...extras);
  return element("tr", { ariaCurrent: current, onclick }, first, ...cells);
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// One logarithmic scale for several histograms, whose bins are [lowest norm, highest norm, rows].
export function normScale(histograms) {
  const edges = histograms
    .flat()
    .filter(([low]) => low > 0)
    .flatMap(([low, high]) => [low, high])
    .map(Math.log);
  if (!edges.length) return null;
  const [start, stop] = [Math.min(...edges) - 0.1, Math.max(...edges) + 0.1];
  return {
    percent: (norm) => (100 * (Math.log(norm) - start)) / (stop - start),
    ticks: [0, 1, 2, 3, 4].map((step) => Math.exp(start + ((stop - start) * step) / 4)),
  };
}

export function histogram(bins, scale) {
  // The bins are of unequal width, so it is a bar's area that stands for its rows.
  const bars = bins
    .filter(([low]) => low > 0)
    .map(([low, high, rows]) => {
      const [x, width] = [scale.percent(low), scale.percent(high) - scale.percent(low)];
      return { x, width, density: rows / width, label: `${rounded(low)} to ${rounded(high)}: ${count(rows, "row")}` };
    });
  const highest = Math.max(...bars.map((bar) => bar.density));
  const rectangles = bars.map(({ x, width, density, label }) => {
    const height = Math.max(4, (100 * density) / highest); // A single stray row must still show.
    return shape("rect", { x, y: 100 - height, width: width * 0.88, height }, shape("title", {}, label));
  });
  return chart("histogram", "Histogram of row norms", 100, rectangles);
}

// A bar for each component, up or down from the middle. `largest` is the value that fills the height.
export function vectorBars(values, largest) {
  const rectangles = values.map((value, x) => {
    const height = Number.isFinite(value) ? Math.max(1, (50 * Math.abs(value)) / (largest || 1)) : 100;
    const [kind, y] = !Number.isFinite(value) ? ["odd", 0] : value < 0 ? ["negative", 50] : ["positive", 50 - height];
    return shape("rect", { class: kind, x, y, width: 0.8, height }, shape("title", {}, `[${x}] ${exact(value)}`));
  });
  return chart("vector", "The vector's components", Math.max(values.length, 32), rectangles);
}

function chart(kind, label, width, rectangles) {
  const frame = { viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none" };
  return shape("svg", { class: kind, role: "img", "aria-label": label, ...frame }, ...rectangles);
}
