// The console: signing in, and keeping the page in step with the service.

import { events, forgetKey, hasKey, json, keepKey } from "./api.js";
import { Collection } from "./collection.js";
import { find, reporting, tell } from "./dom.js";
import { jobOf, offer, onSubmit } from "./forms.js";
import { certificateRow, jobRow, nameOf, tailOf, uploadRow } from "./rows.js";
import { openComparison, openReport } from "./viewer.js";

const POLL_MILLISECONDS = 1000;
const MOST_COMPARED = 6;
const SIGNED_OUT = "certmark.signed-out";

const jobs = new Collection("jobs", 5);
const certificates = new Collection("certificates", 10);
const models = new Collection("models", 20);
const datasets = new Collection("datasets", 20);
const collections = [jobs, certificates, models, datasets];

const ticked = () => [...certificates.section.querySelectorAll(":checked")].map((box) => box.value);

function modelOf({ model: id }) {
  const model = models.items.find((each) => each.id === id);
  return model ? nameOf(model) : id && `model ${tailOf(id)}`;
}

function draw() {
  for (const uploads of [models, datasets]) {
    uploads.show((upload) => [upload.status, upload.waiting, upload.labels], uploadRow);
    offer(uploads);
  }
  certificates.show((each) => each.revoked, (each) => certificateRow(each, { openReport }));
  find("#compare").disabled = ticked().length < 2 || ticked().length > MOST_COMPARED;
  const shown = jobs.show(
    (job) => [job.status, job.waiting, modelOf(job)],
    (job) => jobRow(job, modelOf(job), { cancel, openReport }),
  );
  for (const [job, row] of shown.filter(([, row]) => find("progress", row))) {
    find("progress", row).value = job.progress;
    find(".progress small", row).textContent = `${Math.floor(100 * job.progress)}% ${job.stage ?? ""}`;
  }
}

let isStale = false;

async function load() {
  isStale = true;
  await Promise.all(collections.map((collection) => collection.load()));
  isStale = false;
}

async function update(action) {
  await reporting(find("#trouble"), action);
  draw();
}

const cancel = (id) => update(() => json(`jobs/${id}/cancel`, { method: "POST" }).then(load));

/** Between loads only what is unsettled is fetched. */
async function poll() {
  try {
    const settled = await Promise.all(collections.map((collection) => collection.follow()));
    if (isStale || settled.includes(true)) await update(load);
    else draw();
  } catch (error) {
    isStale = true;
    tell(find("#trouble"), error.message);
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

/** Loading the page again leaves nothing of the project in it. */
function signOut(reason = "") {
  forgetKey();
  sessionStorage.setItem(SIGNED_OUT, reason);
  location.reload();
}

async function enter() {
  events.addEventListener("refused", ({ detail }) => signOut(detail.message), { once: true });
  find("#sign-in").remove();
  await update(load);
  find("main").hidden = find("#session").hidden = false;
  addEventListener("focus", () => update(load));
  poll();
}

onSubmit(find("#sign-in"), async (fields) => {
  try {
    keepKey(new Map(fields).get("key") ?? "");
    await json("summaries/models?limit=1");
  } catch (error) {
    forgetKey();
    throw error.status === 401 ? new Error("This key is not known here, or was revoked.") : error;
  }
  await enter();
});

onSubmit(find("#upload"), async (fields) => {
  const [form, body] = [find("#upload"), new FormData()];
  const [kind, bar] = [form.elements.kind.value, find("progress", form)];
  for (const [name, value] of fields) if (name !== "kind") body.append(name, value);
  Object.assign(bar, { hidden: false, value: 0 });
  try {
    await json(kind, { method: "POST", body, onProgress: (share) => (bar.value = share) });
  } finally {
    bar.hidden = true;
  }
  form.reset(); // Options left over from one file would misread the next.
  form.elements.kind.value = kind;
  await update(load);
});

onSubmit(find("#certify"), async (fields) => {
  await json("jobs", { method: "POST", body: JSON.stringify(jobOf(fields)) });
  await update(load);
  jobs.section.scrollIntoView({ block: "nearest" });
});

for (const collection of collections) {
  find(".older", collection.section).onclick = () => update(() => collection.loadOlder());
}
certificates.section.onchange = draw;
find("#compare").onclick = () => openComparison(ticked());
find("#refresh").onclick = () => update(load);
find("#sign-out").onclick = () => signOut();

if (hasKey()) {
  enter();
} else {
  find("#sign-in").hidden = false;
  find("#sign-in input").focus();
  tell(find("#sign-in [role=alert]"), sessionStorage.getItem(SIGNED_OUT));
  sessionStorage.removeItem(SIGNED_OUT);
}
