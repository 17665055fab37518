// What is on the screen is in the address, after its #. So Back, a reload and a link all work.

export const address = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export function hashWith(changes) {
  const parts = Object.entries({ ...address(), ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(parts)}`;
}

/** `state` is kept with the new entry of the history. */
export function go(changes, { replace = false, state = null } = {}) {
  history[replace ? "replaceState" : "pushState"](state, "", hashWith(changes));
  dispatchEvent(new HashChangeEvent("hashchange"));
}
