// A key's nearest neighbours in its own table, by cosine.

import { choose } from "./address.js";
import * as api from "./api.js";
import { element, note, problem } from "./draw.js";
import { rounded } from "./words.js";

const TOP = 10;

// Gives the button that shows or hides them, and if they are shown, their list, which fills itself.
export function neighboursOf(model, version, table, key, isShown) {
  const onclick = () => choose({ near: isShown ? null : key });
  const button = element("button", { type: "button", className: "plain near", ariaExpanded: isShown, onclick }, "Nearest");
  if (!isShown) return { button };
  const list = element("div", { className: "neighbours" }, note("Searching…"));
  api.nearest(model, version, table, key, TOP).then(
    ({ keys, scores }) => {
      const items = keys.map((other, index) => neighbour(other, scores[index]));
      list.replaceChildren(items.length ? element("ol", {}, ...items) : note("The table has no other key."));
    },
    ({ message }) => list.replaceChildren(problem(message)),
  );
  return { button, list };
}

// A key that is not UTF-8 cannot be typed, and so cannot be followed either.
function neighbour(key, score) {
  const onclick = () => choose({ keys: String(key), near: String(key) });
  const name = key.b64
    ? note(`base64 ${key.b64}`)
    : element("button", { type: "button", className: "plain", onclick }, String(key));
  return element("li", {}, name, " ", note(`cosine ${rounded(score ?? NaN)}`));
}
