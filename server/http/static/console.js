// The page: it reads what the address asks for, and shows that or says why it cannot.

import { currentView, settle } from "./address.js";
import * as api from "./api.js";
import { $, badge, element, note } from "./draw.js";
import { drawEvents } from "./events.js";
import { drawLookup } from "./lookup.js";
import { drawTables, revealTable, tableOf } from "./tables.js";
import { drawVersions, linesOf } from "./versions.js";
import { age, count, time } from "./words.js";

const RETRY_SECONDS = 3;

let loaded; // What was last read, and for which view.
let turn = 0; // Only the latest view may change the page, in whatever order replies arrive.
let drawnHash;
let retry;

// Another table or other keys need nothing new to be read.
const isLoaded = (view) =>
  loaded && ["model", "version", "lines", "unfold"].every((part) => view[part] === loaded.view[part]);

async function show({ refresh = false } = {}) {
  const [mine, view] = [++turn, currentView()];
  clearTimeout(retry);
  if (view.model !== loaded?.view.model) showOnly(view.model, []);
  try {
    const loads = refresh || !isLoaded(view) || loaded.stale;
    if (loads) {
      setStatus("Waiting for the server…", true);
      const fresh = await load(view);
      if (mine !== turn) return;
      loaded = fresh;
      if (!view.model && loaded.model) settle({ model: loaded.model.name });
    }
    setStatus(`Read ${time(loaded.time)}`);
    const lookup = keepingFocus(() => draw(loaded, currentView()));
    drawnHash = location.hash;
    const answered = await lookup;
    // The label has moved on since the page was read, so the rest of the page follows the lookup.
    if (answered && answered !== loaded.chosen.version && !loads && mine === turn) show({ refresh: true });
  } catch (error) {
    if (mine === turn) (error instanceof api.Unauthorized ? askForKey : showOutage)(error, currentView());
  }
}

async function load(view) {
  const models = await api.listModels();
  const model = view.model ? models.find(({ name }) => name === view.model) : models[0];
  const found = { view: { ...view, model: model?.name ?? view.model }, time: Date.now(), models, model };
  if (!model || model.error) return found;
  const wanted = view.version ?? String(model.live ?? model.versions.at(-1)?.version);
  const chosen = model.versions.find(({ version, labels }) => String(version) === wanted || labels.includes(wanted));
  const lines = linesOf(model, view, chosen);
  const read = async ([{ version }]) => [version, await contentsOf(model.name, version)];
  const contents = new Map(await Promise.all(lines.filter((line) => line.length === 1).map(read)));
  return { ...found, chosen, lines, contents };
}

// A version that is damaged, or was pruned just now, must not hide the others. An outage is not the version's fault.
async function contentsOf(model, version) {
  try {
    return await api.contents(model, version);
  } catch (error) {
    if (error instanceof api.Unreachable || error instanceof api.Unauthorized) throw error;
    if (error instanceof api.Unavailable) await api.listModels();
    return { tables: {}, tensors: {}, error: error.message };
  }
}

// Gives the promise of its lookup, if there is one.
function draw(loaded, view) {
  const { models, model, chosen } = loaded;
  $("models").replaceChildren(...models.map((each) => modelLink(each, each === model)));
  if (!model && !view.model) return showOnly("", ["empty"]);
  if (!model) return showOnly(view.model, [], `There is no model "${view.model}". It may be mistyped or deleted.`);
  if (model.error) return showOnly(model.name, [], `This model cannot be read: ${model.error}`);

  const contents = loaded.contents.get(chosen?.version);
  const readable = contents && !contents.error;
  const table =
    readable && (view.table === undefined ? Object.values(contents.tables)[0] : tableOf(contents, view.table));
  const parts = ["model", readable && "contents", table && "lookup", model.paused && "paused"];
  showOnly(model.name, parts, absence(view, chosen, contents, table));
  const stored = model.versions.find(({ version }) => version === model.live)?.created;
  const live = stored ? `version ${model.live} is live, stored ${age(loaded.time - new Date(stored))} ago` : "none is live";
  $("summary").textContent = `${count(model.versions.length, "version")}; ${live}${model.hold ? "; on hold" : ""}`;
  $("paused").textContent = `The stream of run "${model.paused}" is paused after a rollback, until someone resumes it.`;
  drawVersions(loaded, table || undefined);
  drawEvents(model);
  if (readable) drawTables(contents, chosen.version, chosen.held ? chosen.held_back : [], table);
  revealTable();
  if (!table) return;
  settle({ table: view.table ?? table.name });
  return drawLookup(model, chosen.version, table, view);
}

// Says which part of the view cannot be shown, if any.
function absence(view, chosen, contents, table) {
  if (!chosen)
    return view.version === undefined ? "" : `There is no version "${view.version}". It may be mistyped or pruned.`;
  if (contents.error) return `Version ${chosen.version} cannot be read: ${contents.error}`;
  return table || view.table === undefined ? "" : `Version ${chosen.version} has no table "${view.table}".`;
}

function modelLink({ name, live, error }, current) {
  const state = error ? badge("unreadable", "warning") : note(live ? `v${live}` : "staged");
  return element("a", { id: `model-${name}`, href: `#${name}`, ariaCurrent: current }, name, state);
}

function showOnly(name, parts, problem = "") {
  for (const id of ["sign-in", "empty", "model", "paused", "contents", "lookup"]) $(id).hidden = !parts.includes(id);
  document.title = name ? `${name} - kvexport` : "kvexport";
  $("name").textContent = name;
  $("summary").textContent = "";
  $("model").classList.remove("stale");
  showProblem(problem);
}

function showProblem(text) {
  $("problem").textContent = text;
  $("problem").hidden = !text;
}

function setStatus(text, busy = false) {
  $("status").textContent = text;
  document.querySelector("main").ariaBusy = busy;
}

// What was read before stays, dimmed, but only if it is what the address asks for.
function showOutage({ message }, view) {
  if (location.hash !== drawnHash) showOnly(view.model, []);
  if (loaded) loaded.stale = true;
  $("model").classList.add("stale");
  setStatus(isLoaded(view) ? `Read ${time(loaded.time)}` : "");
  showProblem(`${message.replace(/\.?$/, ".")} Trying again every ${RETRY_SECONDS} seconds.`);
  retry = setTimeout(show, RETRY_SECONDS * 1000);
}

function askForKey({ message }) {
  loaded = undefined;
  $("models").replaceChildren();
  setStatus("");
  showOnly("", ["sign-in"], api.hasApiKey() ? message : "");
  $("api-key").focus();
}

// "Show older" goes away with the last of them, and then the oldest version takes its focus.
function keepingFocus(redraw) {
  const { id } = document.activeElement;
  const result = redraw();
  const target = id === "more" && $("more").hidden ? [...$("versions").querySelectorAll("button")].at(-1) : $(id);
  target?.focus({ preventScroll: true });
  return result;
}

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  api.setApiKey($("api-key").value.trim());
  $("api-key").value = "";
  show();
};
$("refresh").onclick = () => show({ refresh: true });
window.onpopstate = () => show();
show();
