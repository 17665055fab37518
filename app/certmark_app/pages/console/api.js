// Requests to the service that served this page. Addresses are relative, so a prefix works.

const KEY = "certmark.key";
const UNREACHABLE = "The service cannot be reached.";
const CUT_OFF = "The upload was cut off. The service cannot be reached, the files are over its "
  + "limit, or they have changed since they were chosen.";

export const events = new EventTarget();

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const forgetKey = () => sessionStorage.removeItem(KEY);

export function keepKey(typed) {
  const key = typed.trim();
  if (!/^[ -~]+$/.test(key)) throw new Error("That is not an API key: a key is plain ASCII text.");
  sessionStorage.setItem(KEY, key);
}

async function problemOf({ status, response }) {
  try {
    const { detail = `The answer was ${status}.`, code } = JSON.parse(await response.text());
    return Object.assign(new Error(detail), { code });
  } catch {
    return new Error(`The answer was ${status}.`); // From a proxy, and so no problem document.
  }
}

/** The answer as a Blob. Unlike `fetch`, XMLHttpRequest tells how far an upload has come. */
export async function send(path, { method = "GET", body, headers = {}, onProgress } = {}) {
  const request = new XMLHttpRequest();
  request.open(method, `v1/${path}`);
  request.responseType = "blob";
  request.setRequestHeader("Authorization", `Bearer ${sessionStorage.getItem(KEY)}`);
  for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
  if (typeof body === "string") request.setRequestHeader("Content-Type", "application/json");
  if (onProgress) request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
  await new Promise((resolve, reject) => {
    request.onload = resolve;
    request.onerror = () => reject(new Error(body instanceof FormData ? CUT_OFF : UNREACHABLE));
    request.send(body);
  });
  if (request.status < 400) return request.response;
  const problem = Object.assign(await problemOf(request), { status: request.status });
  if (request.status === 401) events.dispatchEvent(new CustomEvent("refused", { detail: problem }));
  throw problem;
}

export const json = async (path, options) => JSON.parse(await (await send(path, options)).text());

/** A link cannot carry the key, so the file is fetched first. */
export async function save(path, download) {
  const href = URL.createObjectURL(await send(path));
  Object.assign(document.createElement("a"), { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
