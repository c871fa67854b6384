// The last moves of a model's labels, newest first.

import { $, element } from "./draw.js";
import { time } from "./words.js";

export function drawEvents({ events }) {
  const version = (number) => (number === null ? "nothing" : `v${number}`);
  const line = ({ at, command, by, label, old, new: now }) =>
    element("li", {}, `${time(at)}: ${command} moved ${label} from ${version(old)} to ${version(now)} (${by})`);
  $("events").hidden = !events.length;
  $("moves").replaceChildren(...events.toReversed().map(line));
}
