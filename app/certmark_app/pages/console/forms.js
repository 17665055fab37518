// Reading the forms. What was typed goes to the service as text, and the service judges it.

import { find, reporting, tell, visible } from "./dom.js";
import { nameOf, tailOf } from "./rows.js";

/** Show the fields of the chosen kind alone. Disabled ones are neither checked nor sent. */
function showKind(form) {
  for (const fields of form.querySelectorAll("[data-kind]")) {
    fields.hidden = fields.disabled = fields.dataset.kind !== form.elements.kind.value;
  }
}

/** Calls `submit` with the form's filled-in fields, as pairs of a name and a value. */
export function onSubmit(form, submit) {
  showKind(form);
  find(".switch", form)?.addEventListener("change", () => {
    showKind(form);
    tell(find("[role=alert]", form), null);
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const fields = [...new FormData(form)]
      .map(([name, value]) => [name, value instanceof File ? value : value.trim()])
      .filter(([, value]) => value !== "");
    const button = find("button", form);
    button.disabled = true;
    await reporting(find("[role=alert]", form), () => submit(fields));
    button.disabled = false;
  });
}

/** A field called `require.radius` goes inside `require`. */
export function jobOf(fields) {
  const job = {};
  for (const [path, value] of fields) {
    const [name, inner] = path.split(".");
    job[name] = inner ? { ...job[name], [inner]: value } : value;
  }
  return job;
}

/** Offer a collection's uploads. No choice is ever made, or changed, on the user's behalf. */
export function offer({ name, items }) {
  const usable = items.filter((upload) => upload.status !== "rejected");
  for (const select of document.querySelectorAll(`select[data-from=${name}]`)) {
    const chosen = select.value;
    const options = [
      new Option(usable.length ? "Choose…" : "Upload one first", ""),
      ...usable.map(({ id, ...upload }) => new Option(`${visible(nameOf(upload))} (${tailOf(id)})`, id, false, id === chosen)),
    ];
    const isSame = options.length === select.length
      && options.every((option, at) => option.value === select[at].value);
    if (!isSame) select.replaceChildren(...options);
  }
}
