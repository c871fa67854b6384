// The view is all that the user chose. It lives in the address, as in #ranker?version=3&table=user&keys=7.
// That part of an address is never sent, so keys stay out of a proxy's log.

export function currentView() {
  const [, model, query] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
  return { ...Object.fromEntries(new URLSearchParams(query)), model };
}

// A choice of null takes it out of the address. The page follows through `window.onpopstate`, as it does for Back.
export function choose(change) {
  const hash = hashWith(change);
  if (hash !== location.hash) history.pushState(null, "", hash);
  dispatchEvent(new PopStateEvent("popstate"));
}

// A link that named no model or table means the first, and must go on meaning the same one.
export const settle = (change) => history.replaceState(null, "", hashWith(change));

function hashWith(change) {
  const { model, ...choices } = { version: null, table: null, ...currentView(), ...change };
  const query = String(new URLSearchParams(Object.entries(choices).filter(([, value]) => value !== null)));
  return `#${model}${query && `?${query}`}`;
}
