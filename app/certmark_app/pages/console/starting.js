// The form that starts a job.

import { json } from "./api.js";
import { element, find, tell } from "./dom.js";
import { onSubmit, showKind } from "./forms.js";
import { offerUploads, picker } from "./pickers.js";
import { TASKS, mayUse } from "./tasks.js";

const form = find("#start");
const status = find("[role=status]", form);

function control(field) {
  if (Array.isArray(field)) return element("div", { className: "row" }, ...field.map(control));
  const { label, from, options, value, ...input } = field;
  if (from) return picker(field);
  if (value) return element("label", { className: "tick" }, element("input", { ...input, type: "checkbox", value }), label);
  const choices = Object.entries(options ?? {}).map(([chosen, text]) => new Option(text, chosen));
  return element("label", {}, label, element(options ? "select" : "input", input, ...choices));
}

function fieldset(kind, { about, fields, more, pass }) {
  const made = element("fieldset", {},
    element("small", {}, about),
    ...fields.map(control),
    more && element("details", {}, element("summary", {}, "More settings"), ...more.map(control)),
    pass && element("h3", {}, "To pass ", element("span", { className: "soft" }, "(without this, there is no verdict)")),
    ...(pass ?? []).map(control));
  made.dataset.kind = kind;
  return made;
}

/** A field called `require.radius` goes inside `require`. */
function jobOf(fields) {
  const job = {};
  for (const [path, value] of fields) {
    const [name, inner] = path.split(".");
    job[name] = inner ? { ...job[name], [inner]: value } : value;
  }
  return job;
}

/** The same request keeps its key, so a second press or a lost answer makes no second job. */
let last = {};

async function submit(body) {
  if (body !== last.body) last = { body, key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
  const job = await json("jobs", { method: "POST", body, headers: { "Idempotency-Key": last.key } });
  const isRepeat = job.id === last.id;
  last.id = job.id;
  if (!isRepeat || !["failed", "cancelled"].includes(job.status)) return isRepeat;
  last = {};
  return submit(body);
}

function again() {
  last = {};
  tell(status, null);
  form.requestSubmit();
}

export function setUpStarting(role, { refresh, onStarted }) {
  const groups = new Map();
  for (const [kind, task] of Object.entries(TASKS).filter(([kind]) => mayUse(role, kind))) {
    if (!groups.has(task.group)) groups.set(task.group, element("optgroup", { label: task.group }));
    groups.get(task.group).append(new Option(task.title, kind));
    find("[role=alert]", form).before(fieldset(kind, task));
  }
  form.elements.kind.append(...groups.values());
  showKind(form);
  form.elements.kind.onchange = () => {
    showKind(form);
    tell(find("[role=alert]", form), null);
    refresh(offerUploads);
  };
  form.oninput = () => tell(status, null);
  onSubmit(form, async (fields) => {
    const isRepeat = await submit(JSON.stringify(jobOf(fields)));
    tell(status, isRepeat ? "This job was already started. " : "Started.");
    if (isRepeat) status.append(element("button", { type: "button", onclick: again }, "Run it once more"));
    await onStarted();
  });
}
