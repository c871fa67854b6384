// The server's routes. Paths are relative, so that the page also works behind a proxy's prefix.

const API_KEY = "kvexport.apiKey";
const PATIENCE_SECONDS = 15;

export class Unauthorized extends Error {}
export class Unavailable extends Error {} // Asking again may help.
export class Unreachable extends Unavailable {}

export const setApiKey = (key) => sessionStorage.setItem(API_KEY, key);
export const hasApiKey = () => Boolean(sessionStorage.getItem(API_KEY));

export const listModels = () => call("console/models");

export const contents = (model, version) => call(`v1/${modelPath(model)}/versions/${version}`);

// Keys stay strings all the way, since a JavaScript number cannot hold every 64-bit id.
export function lookupRequest(model, version, table, keys) {
  const path = `${modelPath(model)}/lookup`;
  const body = JSON.stringify({ version, tables: { [table]: { keys } } });
  const authorization = hasApiKey() ? ' -H "Authorization: Bearer $API_KEY"' : "";
  return {
    send: async () => withoutNulls(await call(`console/${path}`, body), table),
    curl: `curl ${shellQuote(new URL(`v1/${path}`, location.href).href)}${authorization} -d ${shellQuote(body)}`,
  };
}

export async function nearest(model, version, table, key, top) {
  const tables = { key: { table, keys: [key] }, best: { table, top, cosine: "key", exclude: [key] } };
  return (await call(`console/${modelPath(model)}/lookup`, JSON.stringify({ version, tables }))).tables.best;
}

// JSON has only null for NaN and infinity, so the reply lists what each one was.
function withoutNulls({ version, tables }, table) {
  const { vectors, found, nulls } = tables[table];
  const meanings = nulls.values();
  return {
    version,
    found,
    vectors: vectors.map((vector) => vector.flat().map((value) => value ?? Number(meanings.next().value))),
  };
}

const modelPath = (model) => `models/${encodeURIComponent(model)}`;
const shellQuote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

async function call(path, body) {
  const headers = new Headers();
  if (hasApiKey()) {
    // A header is made of bytes, and the server reads them as UTF-8.
    const bytes = new TextEncoder().encode(sessionStorage.getItem(API_KEY));
    headers.set("Authorization", `Bearer ${String.fromCharCode(...bytes)}`);
  }
  const signal = AbortSignal.timeout(PATIENCE_SECONDS * 1000);
  const lost = () => {
    throw new Unreachable(
      signal.aborted ? `The server did not answer in ${PATIENCE_SECONDS} seconds.` : "The server cannot be reached.",
    );
  };
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body, signal }).catch(lost);
  if (response.status === 401) throw new Unauthorized("The server did not accept the API key.");
  if (response.ok) return JSON.parse(await response.text().catch(lost), keepLongIntegers);
  const failure = await response.json().catch(() => ({}));
  throw new (response.status > 500 ? Unavailable : Error)(failure.error ?? `The server answered ${response.status}.`);
}

function keepLongIntegers(_, value, context) {
  const rounded = typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source);
  return rounded ? BigInt(context.source) : value;
}
