// Reports and comparisons. A link cannot carry the key, so each is fetched and shown as a blob.

import { send } from "./api.js";
import { element, find, reporting, tell } from "./dom.js";

const dialog = find("dialog");
const links = [...dialog.querySelectorAll("a")];
let latest = null;

function link(selector, blob, download) {
  const properties = { href: URL.createObjectURL(blob), hidden: false, ...(download && { download }) };
  return Object.assign(find(selector), properties).href;
}

async function show(path, name, envelopePath) {
  const turn = (latest = Symbol());
  find("iframe", dialog)?.remove();
  tell(find("[role=alert]", dialog), null);
  for (const each of links) {
    URL.revokeObjectURL(each.href);
    each.hidden = true;
  }
  dialog.showModal();
  await reporting(find("[role=alert]", dialog), async () => {
    const [page, envelope] = await Promise.all([send(path), envelopePath && send(envelopePath)]);
    if (turn !== latest) return;
    link("#save-page", page, `${name}.html`);
    if (envelope) link("#save-envelope", envelope, "certificate.json");
    dialog.append(element("iframe", { title: name, sandbox: "", src: link("#new-tab", page) }));
  });
}

export const openReport = (id) =>
  show(`certificates/${id}/report`, "certificate.report", `certificates/${id}/envelope`);

export const openComparison = ([first, ...others]) =>
  show(`certificates/${first}/comparison?${others.map((id) => `with=${id}`).join("&")}`, "comparison");
