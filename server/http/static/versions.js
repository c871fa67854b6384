// The list of a model's versions. A stream makes one a second, so runs of deltas are folded.

import { choose } from "./address.js";
import { $, badge, cell, choosableRow, element, histogram, normScale, note, numberCell } from "./draw.js";
import { count, rounded, size, time, whole } from "./words.js";
import { flawsOf, tableOf } from "./tables.js";

const LINES_AT_ONCE = 8;
const SHORTEST_FOLD = 3;

// Gives the lines of the list, newest first. A line is one version or a fold of several.
export function linesOf(model, view, chosen) {
  const newestFirst = model.versions.toReversed();
  const unfolded = newestFirst.filter(({ version }) => version <= Number(view.unfold)).slice(0, LINES_AT_ONCE);
  const pinned = (info) => info.labels.length || info === chosen || unfolded.includes(info);
  const folds = (info) => !info.full && !pinned(info);
  const groups = [];
  for (const info of newestFirst) {
    const newer = groups.at(-1)?.at(-1);
    const isAlike = newer?.run === info.run && newer?.held === info.held;
    if (isAlike && folds(newer) && folds(info)) groups.at(-1).push(info);
    else groups.push([info]);
  }
  const lines = groups.flatMap((group) => (group.length < SHORTEST_FOLD ? group.map((info) => [info]) : [group]));
  const most = Number(view.lines) || LINES_AT_ONCE;
  return lines.filter(([info], index) => index < most || pinned(info));
}

export function versionOptions(model) {
  const option = ({ version, labels }) => new Option([`v${version}`, ...labels].join(" "), version);
  return model.versions.toReversed().map(option);
}

export function drawVersions({ model, chosen, lines, contents }, table) {
  const sameTable = (version) => tableOf(contents.get(version), table?.name);
  const scale = normScale([...contents.keys()].map((version) => sameTable(version)?.norms ?? []));
  const rowsOf = (info) => {
    const { error } = contents.get(info.version);
    const reasons = [...reasonsOf(info), ...(error ? [`Cannot be read: ${error}`] : [])];
    const norms = normsOf(sameTable(info.version), scale);
    return [versionRow(info, info === chosen, norms), ...reasons.map(reasonRow)];
  };
  $("versions").replaceChildren(
    ...lines.flatMap((line) => (line.length > 1 ? foldRow(line, lines.length) : rowsOf(line[0]))),
  );
  $("version").replaceChildren(...versionOptions(model));
  $("version").value = chosen?.version;
  $("norms-title").textContent = table ? `Row norms of ${table.name}` : "";
  $("norms-axis").replaceChildren(element("div", {}, ...(scale?.ticks ?? []).map((tick) => note(rounded(tick)))));

  const older = model.versions.length - lines.flat().length;
  $("more").hidden = !older;
  $("more").textContent = `Show older (${whole(older)})`;
  $("more").onclick = () => choose({ lines: lines.length + LINES_AT_ONCE });
}

function versionRow(info, current, norms) {
  const { version, labels, base, run, streamed, full, held, created, source, step, rows, nbytes } = info;
  const extras = [
    ...labels.map((label) => badge(label, label === "live" ? "live" : "")),
    held && badge("held back", "warning"),
    base && note(`${full ? "full, stored as a delta" : streamed ? "streamed" : "delta"} over v${base}`),
    run && note(`run ${run}`),
  ];
  return choosableRow(
    { id: `version-${version}`, label: `v${version}`, current, onclick: () => choose({ version }) },
    extras.filter(Boolean),
    element("td", { className: "when" }, time(created), ...(current && source ? [note(source)] : [])),
    step === null ? cell() : numberCell("step", whole(step)),
    numberCell("rows", whole(rows)),
    numberCell("size", size(nbytes)),
    element("td", { className: "norms" }, ...norms),
  );
}

const reasonsOf = ({ held, held_back }) => (held ? held_back.map((reason) => `Held back: ${reason}`) : []);
const reasonRow = (text) => element("tr", { className: "reason" }, element("td", { colSpan: 6 }, text));

// Its button has the id of its newest version, which so takes the focus once it is unfolded.
function foldRow(line, listed) {
  const [newest, oldest] = [line[0], line.at(-1)];
  const label = `${count(line.length, "delta")}, v${oldest.version} to v${newest.version}`;
  const onclick = () => choose({ unfold: newest.version, lines: listed + LINES_AT_ONCE + 1 });
  const facts = [
    element("button", { id: `version-${newest.version}`, className: "plain", ariaExpanded: false, onclick }, label),
    newest.held && badge("held back", "warning"),
    newest.run && note(`run ${newest.run}`),
    oldest.step !== null && newest.step !== null && note(`steps ${whole(oldest.step)} to ${whole(newest.step)}`),
    note(`${time(oldest.created)} to ${time(newest.created)}`),
  ];
  const row = element("tr", { className: "fold" }, element("td", { colSpan: 6 }, ...facts.filter(Boolean)));
  return [row, ...reasonsOf(newest).map(reasonRow)];
}

function normsOf(table, scale) {
  if (!table) return [];
  const zeros = table.norms.find(([low]) => low === 0)?.[2];
  const drawn = [scale && histogram(table.norms, scale), zeros && note(`${count(zeros, "row")} of zeros`)];
  return [...drawn.filter(Boolean), ...flawsOf(table)];
}

$("version").onchange = () => choose({ version: $("version").value });
