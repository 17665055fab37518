// The form that uploads. It is free again at once, and each upload's outcome stays beneath it.

import { json } from "./api.js";
import { element, find, prose } from "./dom.js";
import { fieldsOf, labelsOf, showKind } from "./forms.js";
import { unchoose } from "./pickers.js";
import { badge, factsOf, nameOf } from "./rows.js";

const MOST_SHOWN = 4;
const RETRY_MILLISECONDS = 2000;

const form = find("#upload");
const sent = find("#sent");

/** Options left over from one file would misread the next. */
function clear(kind) {
  form.reset();
  form.elements.kind.value = kind;
  showKind(form);
}

function restore(kind, fields) {
  clear(kind);
  const files = new DataTransfer();
  for (const [name, value] of fields) {
    if (value instanceof File) files.items.add(value);
    else form.elements[name].value = value;
  }
  form.elements.file.files = files.files;
}

/** The upload once it has been read. `onWait` hears why that has not happened yet. */
async function settled(kind, upload, onWait) {
  while (upload.status === "pending") {
    onWait(upload.waiting);
    try {
      upload = await json(`${kind}/${upload.id}?wait=3`);
    } catch (error) {
      if (error.status === 404) throw error;
      await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
    }
  }
  return upload;
}

async function upload(kind, fields, refresh) {
  const [body, entry] = [new FormData(), element("li", {})];
  for (const field of fields) body.append(...field);
  const title = body.get("name") ?? body.get("file").name;
  const note = (tone, message) => message && element("p", { className: `note ${tone}` }, ...prose(message, labelsOf(form)));
  const show = (state, ...below) => entry.replaceChildren(
    element("div", { className: "line" }, element("b", { className: "text" }, element("bdi", {}, title)), badge(state)),
    ...below.filter(Boolean),
  );
  const bar = element("progress", { ariaLabel: "Sent so far", value: 0 });
  show("sending", bar);
  sent.prepend(entry);
  unchoose((older) => [nameOf(older), older.file].includes(title));
  try {
    const stored = await json(kind, { method: "POST", body, onProgress: (share) => (bar.value = share) });
    refresh();
    const read = await settled(kind, stored, (why) => show(why ? "waiting" : "pending", note("warn", why)));
    if (read.error) {
      unchoose(({ id }) => id === read.id);
      throw new Error(read.error.detail);
    }
    show("ready", element("small", {}, factsOf(read).filter(Boolean).join(" · ")), ...read.warnings.map(({ message }) => note("warn", message)));
  } catch (error) {
    const onclick = () => restore(kind, fields);
    show("rejected", note("fail", error.message), element("button", { type: "button", onclick }, "Correct it"));
  }
  entry.className = "ended";
  for (const old of [...sent.querySelectorAll(".ended")].slice(MOST_SHOWN)) old.remove();
  refresh();
}

export function setUpUploading({ refresh }) {
  showKind(form);
  find(".switch", form).onchange = () => showKind(form);
  form.onsubmit = (event) => {
    event.preventDefault();
    const [kind, fields] = [form.elements.kind.value, fieldsOf(form).filter(([name]) => name !== "kind")];
    clear(kind);
    upload(kind, fields, refresh);
  };
}
