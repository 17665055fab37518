// The console: signing in, and keeping the page in step with the service.

import { actionsFor } from "./actions.js";
import { go } from "./address.js";
import { events, forgetKey, hasKey, json, keepKey } from "./api.js";
import { setUpBrowsing } from "./browsing.js";
import { Collection } from "./collection.js";
import { element, find, reporting, tell } from "./dom.js";
import { onSubmit } from "./forms.js";
import { offerUploads } from "./pickers.js";
import { jobRow } from "./rows.js";
import { setUpStarting } from "./starting.js";
import { setUpUploading } from "./uploading.js";
import { followAddress } from "./viewer.js";

const POLL_MILLISECONDS = 1000;
// With no job in progress, only another key can change anything: by revoking, say.
const POLLS_PER_LOAD = 5;
const SIGNED_OUT = "certmark.signed-out";

const unfinished = new Collection(find("#unfinished"));
let list = null;

async function loadUnfinished() {
  await unfinished.load();
  unfinished.section.hidden = unfinished.items.length === 0;
}

/** In this order, a job that ends meanwhile is in one list or the other. */
const loadAll = () => loadUnfinished().finally(() => Promise.all([list.load(), offerUploads()]));
const refresh = (load = loadAll) => reporting(find("#trouble"), load);

/** A button's error has a place of its own, so that the next poll does not wipe it. */
const attempt = (action) => reporting(find("#refused"), action);

async function poll() {
  for (let turn = 1; ; turn++) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    const isDue = turn % POLLS_PER_LOAD === 0 || !find("#trouble").hidden;
    if (document.hidden || !(isDue || unfinished.items.length)) continue;
    const state = () => unfinished.items.map((job) => job.id + job.status).join();
    const before = state();
    await refresh(async () => {
      await loadUnfinished();
      if (isDue || state() !== before) await Promise.all([list.load(), offerUploads()]);
    });
  }
}

/** Loading the page again leaves nothing of the project in it. */
function signOut(reason = "") {
  forgetKey();
  sessionStorage.setItem(SIGNED_OUT, reason);
  location.reload();
}

async function enter() {
  const { project, role } = await json("caller");
  events.addEventListener("refused", ({ detail }) => signOut(detail.message), { once: true });
  find("#sign-in").remove();
  find("#caller").append(element("bdi", {}, project), ` · ${role}`);

  const actions = actionsFor(role, { refresh, attempt });
  setUpUploading({ refresh });
  setUpStarting(role, {
    refresh,
    async onStarted() {
      go({ list: null, q: null, filter: null, until: null }, { replace: true });
      await refresh();
      find("#lists").scrollIntoView({ block: "nearest" });
    },
  });
  unfinished.aim({ name: "jobs", query: { status: "unfinished" }, empty: "", row: (job) => jobRow(job, actions) });
  list = setUpBrowsing(role, actions, refresh);
  [list.sibling, unfinished.sibling] = [unfinished, list];
  for (const each of [unfinished, list]) each.older.onclick = () => refresh(() => each.loadOlder());
  for (const follow of [list.followAddress, followAddress]) {
    addEventListener("hashchange", follow);
    follow();
  }
  find("main").hidden = find("#session").hidden = false;
  addEventListener("focus", () => refresh());
  await refresh();
  poll();
}

function askForKey(reason) {
  find("#sign-in").hidden = false;
  find("#sign-in input").focus();
  tell(find("#sign-in [role=alert]"), reason);
}

const unknown = (error) => (error.status === 401 ? new Error("This key is not known here, or was revoked.") : error);

onSubmit(find("#sign-in"), async (fields) => {
  try {
    keepKey(new Map(fields).get("key") ?? "");
    await enter();
  } catch (error) {
    forgetKey();
    throw unknown(error);
  }
});

find("#sign-out").onclick = () => {
  history.replaceState(null, "", location.pathname);
  signOut();
};

if (hasKey()) {
  enter().catch((error) => askForKey(unknown(error).message));
} else {
  askForKey(sessionStorage.getItem(SIGNED_OUT));
  sessionStorage.removeItem(SIGNED_OUT);
}
