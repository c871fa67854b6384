// A lookup in the chosen table: in one version, or in two side by side.

import { choose } from "./address.js";
import * as api from "./api.js";
import { $, element, note, problem, vectorBars } from "./draw.js";
import { neighboursOf } from "./neighbours.js";
import { versionOptions } from "./versions.js";
import { exact, rounded } from "./words.js";

const MOST_KEYS = 200;
const MOST_BARS = 1024;

let textKeys = false;
let drawnKeys; // What is being typed stays until the address has other keys.
let turn = 0;

// Gives the number of the version that answered. It throws if asking again, or with another API key, may help.
export async function drawLookup(model, version, table, view) {
  const mine = ++turn;
  textKeys = table.key_type === "string";
  if (view.keys !== drawnKeys) $("keys").value = view.keys ?? "";
  drawnKeys = view.keys;
  const entitle = (number) => ($("lookup-title").textContent = `Look up in ${table.name}, v${number}`);
  entitle(version);
  $("keys").placeholder = textKeys ? "One key a line" : `${table.dense ? "Row numbers" : "Keys"}, such as 7, 42`;
  $("keys").rows = textKeys ? 3 : 1;
  const labels = Object.keys(model.labels).map((label) => new Option(label));
  $("compare").replaceChildren(new Option("nothing", ""), ...labels, ...versionOptions(model));
  $("compare").value = view.compare ?? "";
  $("copied").textContent = "";
  $("command").hidden = view.keys === undefined;
  if (view.keys === undefined) return $("rows").replaceChildren();

  const keys = textKeys ? view.keys.replace(/\n$/, "").split("\n") : view.keys.split(/[\s,]+/).filter(Boolean);
  // A label is sent as such, since it may have moved since the page was read.
  const names = [view.version ?? (model.live ? "live" : version), ...(view.compare ? [view.compare] : [])];
  const versions = names.map((name) => Number(name) || name);
  const requests = versions.map((version) => api.lookupRequest(model.name, version, table.name, keys));
  $("curl").textContent = requests.map(({ curl }) => curl).join("\n");
  if (keys.length > MOST_KEYS) {
    return $("rows").replaceChildren(problem(`This page draws up to ${MOST_KEYS} keys. The command takes more.`));
  }
  $("rows").replaceChildren(note("Looking up…"));
  const sides = await Promise.all(requests.map(({ send }) => send().catch((error) => ({ error }))));
  if (mine !== turn) return;
  const neighbours = (key) => neighboursOf(model.name, sides[0].version, table.name, key, view.near === key);
  drawRows(keys, versions, sides, neighbours);
  const { error, version: answered } = sides[0];
  if (error instanceof api.Unauthorized || error instanceof api.Unavailable) throw error;
  if (answered) entitle(answered);
  return answered;
}

// A side is one version's reply. One that failed does not hide the other.
function drawRows(keys, versions, sides, neighbours) {
  const names = versions
    .map((asked, index) => sides[index].version ?? asked)
    .map((version) => (typeof version === "number" ? `v${version}` : version));
  const problems = sides.flatMap(({ error }, index) => (error ? problem(`${names[index]}: ${error.message}`) : []));
  const answered = sides.filter(({ error }) => !error);
  const sizes = answered.flatMap(({ vectors }) => vectors.flat()).map((value) => Math.abs(Number(value)));
  const largest = sizes.filter(Number.isFinite).reduce((most, value) => Math.max(most, value), 0);
  const row = (...children) => element("div", { className: "row" }, ...children);
  const keyRow = (key, index) => {
    const vectors = answered.map(({ found, vectors }) => (found[index] ? vectors[index] : null));
    const label = element(
      "div",
      {},
      element("code", {}, key),
      ...(vectors.length > 1 ? [note(difference(...vectors))] : []),
    );
    const drawn = row(label, ...vectors.map((vector) => (vector ? vectorDetails(vector, largest) : note("not found"))));
    if (!sides[0].found?.[index]) return [drawn];
    const { button, list } = neighbours(key);
    label.append(button);
    return list ? [drawn, list] : [drawn];
  };
  const heads = names.filter((_, index) => !sides[index].error).map((name) => element("strong", {}, name));
  const rows = [...(sides.length > 1 ? [row(element("div", {}), ...heads)] : []), ...keys.flatMap(keyRow)];
  $("rows").classList.toggle("compared", answered.length > 1);
  $("rows").replaceChildren(...problems, ...(answered.length ? rows : []));
}

const norm = (numbers) => Math.sqrt(numbers.reduce((sum, value) => sum + value * value, 0));

function vectorDetails(vector, largest) {
  const numbers = vector.map(Number);
  const summary = element(
    "summary",
    {},
    vectorBars(numbers.slice(0, MOST_BARS), largest),
    note(`norm ${rounded(norm(numbers))}`),
  );
  return element("details", {}, summary, element("pre", {}, vector.map(exact).join(", ")));
}

function difference(one, other) {
  if (!one || !other) return one || other ? "in one version only" : "in neither version";
  if (one.length !== other.length) return "the widths differ";
  if (String(one) === String(other)) return "the same";
  return `distance ${rounded(norm(one.map((value, index) => Number(value) - Number(other[index]))))}`;
}

// Over plain HTTP a page has no clipboard, but the older command still copies what is selected.
async function copy() {
  getSelection().selectAllChildren($("curl"));
  const written = await navigator.clipboard?.writeText($("curl").textContent).then(
    () => true,
    () => false,
  );
  $("copied").textContent = written || document.execCommand("copy") ? "Copied" : "Not copied: copy the selected text";
}

$("lookup").onsubmit = (event) => {
  event.preventDefault();
  choose({ keys: $("keys").value, near: null });
};
$("keys").onkeydown = (event) => {
  if (event.key === "Enter" && (!textKeys || event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    $("lookup").requestSubmit();
  }
};
$("compare").onchange = () => choose({ compare: $("compare").value || null, keys: $("keys").value || null });
$("copy").onclick = copy;
