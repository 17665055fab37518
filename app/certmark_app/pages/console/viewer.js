// Reports and comparisons. A link cannot carry the key, so each is fetched and shown as a blob.

import { address, go } from "./address.js";
import { send } from "./api.js";
import { element, find, reporting, tell } from "./dom.js";

const dialog = find("#viewer");
const links = [...dialog.querySelectorAll("a")];
let [latest, shown] = [null, undefined];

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

/** Show what the address names: one certificate's report, or several compared. */
export function followAddress() {
  if (address().report === shown) return;
  shown = address().report;
  if (!shown) return dialog.close();
  const [first, ...others] = shown.split(" ").map(encodeURIComponent);
  if (others.length) show(`certificates/${first}/comparison?with=${others.join("&with=")}`, "comparison");
  else show(`certificates/${first}/report`, "certificate.report", `certificates/${first}/envelope`);
}

export const openReport = (...ids) => go({ report: ids.join(" ") }, { state: "opened here" });

dialog.onclose = () => {
  if (!address().report || dialog.open) return;
  if (history.state) history.back();
  else go({ report: null }, { replace: true });
};
