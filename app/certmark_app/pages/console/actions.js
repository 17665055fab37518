// What a row's buttons do. Whatever cannot be undone is asked about first.

import { json, save, send } from "./api.js";
import { find, tell, visible } from "./dom.js";
import { onSubmit } from "./forms.js";
import { unchoose } from "./pickers.js";
import { openReport } from "./viewer.js";

const COLLECTIONS = { model: "models", dataset: "datasets", property: "properties", job: "jobs" };
const pathOf = (id) => `${COLLECTIONS[id.split("_")[0]]}/${id}`;

const dialog = find("#question");
const form = find("form", dialog);
let onYes = null;

function ask(question, yes, action, { needsReason = false } = {}) {
  form.reset();
  find("#asked").textContent = visible(question);
  find("button.primary", form).textContent = yes;
  find("label", form).hidden = form.elements.reason.disabled = !needsReason;
  tell(find("[role=alert]", form), null);
  onYes = action;
  dialog.showModal();
}

onSubmit(form, async (fields) => {
  await onYes(Object.fromEntries(fields));
  dialog.close();
});
find("[type=button]", form).onclick = () => dialog.close();

export function actionsFor(role, { refresh, attempt }) {
  const forAll = {
    openReport,
    cancel: (id) => attempt(() => send(`jobs/${id}/cancel`, { method: "POST" }).then(() => refresh())),
  };
  return role !== "owner" ? forAll : {
    ...forAll,
    saveOutput: (id, name) => attempt(() => save(`jobs/${id}/outputs/${encodeURIComponent(name)}`, name)),
    // Every copy has the original's name, and shipping the wrong one would blame the wrong recipient.
    saveUpload: (id, recipient) => attempt(async () => {
      const { files } = await json(pathOf(id));
      for (const { name } of files) {
        const saved = recipient && files.length === 1 ? `${recipient} - ${name}` : name;
        await save(`${pathOf(id)}/content?file=${encodeURIComponent(name)}`, saved);
      }
    }),
    remove(id, name, isSecret) {
      let force = false;
      const loss = isSecret ? " Unless you have saved it, no suspect can be tested for this mark again." : "";
      ask(`Delete ${name}? This cannot be undone.${loss} Certificates stay.`, "Delete", async () => {
        try {
          await send(`${pathOf(id)}?force=${force}`, { method: "DELETE" });
        } catch (error) {
          force = error.status === 409;
          if (force) find("button.primary", form).textContent = "Delete anyway";
          throw new Error(error.message.replace(" with `force=true`", " anyway"));
        }
        unchoose((upload) => upload.id === id);
        await refresh();
      });
    },
    revoke: (id, name) => ask(`Revoke this certificate of ${name}? This cannot be undone.`, "Revoke", async (reason) => {
      await send(`certificates/${id}/revoke`, { method: "POST", body: JSON.stringify(reason) });
      await refresh();
    }, { needsReason: true }),
  };
}
