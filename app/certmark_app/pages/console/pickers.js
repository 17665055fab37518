// Choosing an upload, among any number. No choice is ever made on the user's behalf.

import { json } from "./api.js";
import { afterPause, element, find, visible } from "./dom.js";
import { nameOf, tailOf, timeOf, whose } from "./rows.js";

const MOST_OFFERED = 50;
const pickers = [];

const optionFor = (upload) => Object.assign(
  new Option(`${visible(nameOf(upload) + whose(upload))} (${upload.labels === "committed" ? "triggers, " : ""}${tailOf(upload.id)}, ${timeOf(upload)})`, upload.id),
  { upload },
);

async function offer(picker) {
  const { select, search, from, required } = picker;
  const [turn, q] = [(picker.turn = Symbol()), search.value.trim()];
  const { items, next } = await json(`summaries/${from}?${new URLSearchParams({ limit: MOST_OFFERED, ...(q && { q }) })}`);
  const chosen = select.selectedOptions[0]?.upload;
  if (turn !== picker.turn) return;
  // What is chosen stays on offer whatever the search, unless it was rejected.
  const isKept = chosen && !items.some(({ id }) => id === chosen.id);
  const usable = [...(isKept ? [chosen] : []), ...items].filter(({ status }) => status !== "rejected");
  const prompt = usable.length ? (required ? "Choose…" : "None") : (q ? "No match" : "Upload one first");
  const options = [new Option(prompt, ""), ...usable.map(optionFor)];
  if (next) options.push(Object.assign(new Option("Search to find older ones", "more"), { disabled: true }));
  if (options.map((each) => each.text).join() === [...select.options].map((each) => each.text).join()) return;
  select.replaceChildren(...options);
  select.value = usable.find(({ id }) => id === chosen?.id)?.id ?? "";
}

/** Load those that can be seen. */
export const offerUploads = () =>
  Promise.all(pickers.filter(({ select }) => select.matches(":enabled")).map(offer));

/** Drop every choice that `isMeant`, so that nobody starts a job on it by mistake. */
export function unchoose(isMeant) {
  for (const { select } of pickers) {
    const chosen = select.selectedOptions[0]?.upload;
    if (chosen && isMeant(chosen)) select.value = "";
  }
}

export function picker({ name, label, from, required }) {
  const select = element("select", { name, required });
  const search = element("input", { type: "search", placeholder: "Find", maxLength: 255, ariaLabel: `Search: ${label}` });
  const made = { select, search, from, required };
  pickers.push(made);
  search.oninput = afterPause(() => offer(made).catch((error) => (find("option", select).text = error.message)));
  search.onkeydown = (event) => event.key !== "Enter"; // Enter would start the job.
  return element("div", { className: "picker" }, element("label", {}, label, select), search);
}
