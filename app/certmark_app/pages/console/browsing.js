// The tabs of lists, with their search and filters. The service does the searching.

import { address, go, hashWith } from "./address.js";
import { Collection } from "./collection.js";
import { afterPause, element, find } from "./dom.js";
import { certificateRow, fingerprintRow, jobRow, uploadRow } from "./rows.js";
import { TITLES, mayUse } from "./tasks.js";
import { openReport } from "./viewer.js";

const MOST_COMPARED = 6;

const filters = find("#filters");
const ticked = new Set();

/** Each filter is a query, and what the screen calls it. */
function tabsFor(role) {
  const kinds = (isListed) => Object.entries(TITLES).filter(([kind]) => isListed(kind)).map(([kind, title]) => [`kind=${kind}`, title]);
  const uploads = { row: uploadRow, filters: [["status=ready", "Ready"], ["status=rejected", "Rejected"]] };
  return {
    jobs: {
      title: "Jobs", row: jobRow, empty: "No job has ended yet. Upload a model, and then start one.",
      filters: [["status=succeeded", "Finished"], ["status=failed", "Errors"], ["status=cancelled", "Cancelled"], ...kinds((kind) => mayUse(role, kind))],
    },
    certificates: {
      title: "Certificates", row: certificateRow, empty: "No certificates yet.",
      filters: [["verdict=pass", "Pass"], ["verdict=fail", "Fail"], ["revoked=true", "Revoked"], ...kinds((kind) => mayUse("pipeline", kind))],
    },
    models: { title: "Models", empty: "No models yet.", ...uploads },
    datasets: { title: "Data", empty: "No data sets or triggers yet.", ...uploads },
    properties: { title: "Properties", empty: "No properties yet.", ...uploads },
    ...(role === "owner" && { fingerprints: { title: "Fingerprints", row: fingerprintRow, empty: "No fingerprints yet.", filters: [] } }),
  };
}

/** The moment at which a day ends, where the user is. */
function endOf(day) {
  const end = new Date(`${day}T00:00`);
  end.setDate(end.getDate() + 1);
  return end.toJSON();
}

/** The service does not know our titles, so one that was typed becomes its kind. */
function searchFor(typed, list) {
  const q = typed.toLowerCase().replace(":", " ");
  const isTitled = ["jobs", "certificates"].includes(list);
  const [kind, title] = Object.entries(TITLES).find(([, each]) => isTitled && q.startsWith(each.toLowerCase())) ?? [];
  const rest = kind ? q.slice(title.length).trim() : typed;
  return { ...(kind && { kind }), ...(rest && { q: rest }) };
}

function showTicked() {
  find("#compare").disabled = ticked.size < 2 || ticked.size > MOST_COMPARED;
  find("#compare").textContent = ticked.size ? `Compare ${ticked.size}` : "Compare";
}

export function setUpBrowsing(role, actions, refresh) {
  const [tabs, list] = [tabsFor(role), new Collection(find("#browse"))];
  let aimedAt = null;

  list.followAddress = () => {
    const { list: asked, q = "", filter = "", until = "" } = address();
    const name = Object.hasOwn(tabs, asked) ? asked : "jobs";
    if (aimedAt === (aimedAt = JSON.stringify([name, q, filter, until]))) return;
    const tab = tabs[name];
    find("#tabs").replaceChildren(...Object.entries(tabs).map(([other, { title }]) => element("a", {
      href: hashWith({ list: other, filter: null, report: null }), ariaCurrent: other === name ? "page" : null,
    }, title)));
    filters.elements.filter.replaceChildren(new Option("All", ""), ...tab.filters.map(([query, text]) => new Option(text, query)));
    filters.elements.filter.disabled = tab.filters.length === 0;
    for (const [field, value] of Object.entries({ q, filter, until })) {
      if (filters.elements[field].value.trim() !== value) filters.elements[field].value = value;
    }
    find("#comparing").hidden = name !== "certificates";
    const query = {
      ...Object.fromEntries(new URLSearchParams(filter)),
      ...searchFor(q, name),
      ...(until && { until: endOf(until) }),
    };
    const empty = Object.keys(query).length ? "Nothing matches." : tab.empty;
    // Jobs in progress have a list of their own.
    const usual = name === "jobs" && { status: "ended" };
    const row = (item) => {
      if (item.revoked && ticked.delete(item.id)) showTicked();
      return tab.row(item, actions, ticked);
    };
    list.aim({ name, query: { ...usual, ...query }, empty, row });
    refresh(() => list.load());
  };

  const search = () => {
    const { q, filter, until } = filters.elements;
    go({ q: q.value.trim(), filter: filter.value, until: until.value }, { replace: true });
  };
  filters.oninput = afterPause(search);
  filters.onsubmit = (event) => event.preventDefault();
  find("ul", list.section).onchange = ({ target }) => {
    ticked[target.checked ? "add" : "delete"](target.value);
    showTicked();
  };
  find("#compare").onclick = () => openReport(...ticked);
  return list;
}
