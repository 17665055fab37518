// Reading the forms. What was typed goes to the service as text, and the service judges it.

import { find, tell } from "./dom.js";

/** Show the fields of the chosen kind alone. Disabled ones are neither checked nor sent. */
export function showKind(form) {
  for (const fields of form.querySelectorAll("[data-kind]")) {
    fields.hidden = fields.disabled = fields.dataset.kind !== form.elements.kind.value;
  }
}

/** The filled-in fields, as pairs of a name and a value. */
export const fieldsOf = (form) => [...new FormData(form)]
  .map(([name, value]) => [name, value instanceof File ? value : value.trim()])
  .filter(([, value]) => value !== "");

/** What the screen calls each field. A message may name `require.radius` by either part alone. */
export function labelsOf(within) {
  const labels = {};
  for (const field of within?.querySelectorAll("label [name]:not([type=radio])") ?? []) {
    const label = field.closest("label").textContent.replace(field.textContent, "").trim();
    const [outer, inner] = field.name.split(".");
    labels[field.name] = label;
    if (inner) Object.assign(labels, { [outer]: "To pass", [inner]: labels[inner] ?? label });
  }
  return labels;
}

/** Calls `submit` with the fields. An error names and marks those that it is about. */
export function onSubmit(form, submit) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const [button, alert] = [find("button.primary", form), find("[role=alert]", form)];
    const shown = find("[data-kind]:enabled", form) ?? form;
    let message = null;
    button.disabled = true;
    try {
      await submit(fieldsOf(form));
    } catch (error) {
      message = error.message;
    }
    button.disabled = false;
    tell(alert, message, labelsOf(shown));
    for (const field of shown.querySelectorAll("[name]")) {
      field.ariaInvalid = Boolean(message?.includes(`\`${field.name}\``));
      if (field.ariaInvalid === "true") field.closest("details")?.setAttribute("open", "");
    }
  });
}
