// One row for each upload, job, certificate and fingerprint. `actions` are what the key may do.

import { element, find, prose } from "./dom.js";
import { labelsOf } from "./forms.js";
import { TITLES } from "./tasks.js";

const BADGES = {
  sending: ["Sending", "live"],
  pending: ["Reading", "live"],
  queued: ["Queued", "live"],
  running: ["Running", "live"],
  waiting: ["Waiting", "warn"],
  ready: ["Ready", "pass"],
  succeeded: ["Finished", "none"],
  cancelled: ["Cancelled", "none"],
  failed: ["Error", "warn"],
  rejected: ["Rejected", "fail"],
  pass: ["Pass", "pass"],
  fail: ["Fail", "fail"],
  revoked: ["Revoked", "fail"],
  none: ["No verdict", "none"],
  detected: ["Detected", "pass"],
  not_detected: ["Not detected", "none"],
  issued: ["Issued", "none"],
  unfinished: ["No copy made", "warn"],
  untrusted: ["Untrusted", "warn"],
};
const LABELS = { committed: "labels drawn by the service", uploaded: "uploaded labels" };
const UNOWNED = "Uploaded labels: no proof of ownership";
const MADE = { model: "Save model", dataset: "Save triggers", mark: "Save mark" };
const TIME = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export const nameOf = ({ name, file }) => name ?? file;
export const tailOf = (id) => `…${id.slice(-6)}`;
export const timeOf = (item) => TIME.format(new Date(item.created_at)).replaceAll(" ", "\u00a0");
export const badge = (state) => element("span", { className: `badge ${BADGES[state][1]}` }, BADGES[state][0]);

export const whose = ({ recipient }) => (recipient ? ` for ${recipient}` : "");

const counted = (count, what) => count && `${count.toLocaleString("en")} ${what}${count === 1 ? "" : "s"}`;
const note = (tone, message, labels) => message && element("p", { className: `note ${tone}` }, ...prose(message, labels));
const button = (label, action, ...given) => action && element("button", { onclick: () => action(...given) }, label);
const labelsFor = (kind) => ({ ...labelsOf(find("#upload")), ...labelsOf(find(`#start [data-kind="${CSS.escape(kind)}"]`)) });

function row(item, { lead, title, facts, state, below = [], buttons }) {
  const about = [...facts, timeOf(item)].filter(Boolean).map((fact) => `${fact}\u00a0· `).join("");
  const text = element("div", { className: "text" }, title,
    element("small", {}, about, element("span", { className: "id", title: item.id }, tailOf(item.id))));
  const made = element("li", {},
    element("div", { className: "line" }, lead, text, state && badge(state), element("div", { className: "ends" }, ...buttons)),
    ...below);
  made.dataset.id = item.id;
  return made;
}

const named = (name) => element("b", {}, element("bdi", {}, name));

function remarks(what, notices, labels, { open = false } = {}) {
  return notices.length > 0 && element("details", { open },
    element("summary", {}, `${counted(notices.length, "note")} ${what}`),
    ...notices.map((notice) => note("warn", notice.message, labels)));
}

export const factsOf = (upload) => [
  upload.architecture === "none" ? "tensors alone" : upload.architecture ?? upload.format,
  counted(upload.dimension, "weight"),
  counted(upload.count, "input"),
  counted(upload.cases, "case"),
  upload.file !== "mark.npz" && LABELS[upload.labels],
];

export function uploadRow(upload, actions) {
  const { assumptions = [], repairs, warnings } = upload;
  const labels = labelsOf(find("#upload"));
  return row(upload, {
    title: element("span", {}, named(nameOf(upload)), whose(upload)),
    facts: factsOf(upload),
    state: upload.status !== "ready" && (upload.waiting ? "waiting" : upload.status),
    below: [
      note(upload.error ? "fail" : "warn", upload.waiting ?? upload.error?.detail, labels),
      remarks("on how it was read", [...warnings, ...assumptions, ...repairs], labels, { open: warnings.length > 0 }),
    ],
    buttons: [
      button("Save", actions.saveUpload, upload.id, upload.recipient),
      button("Delete", actions.remove, upload.id, nameOf(upload), upload.labels === "committed" || upload.file === "mark.npz"),
    ],
  });
}

/** The title of a job or a certificate, and its other uploads and settings by the form's labels. */
function about({ kind, names: { model, ...names }, chosen, recipient, labels: drawn }) {
  const labels = labelsFor(kind);
  const fact = ([field, value]) => {
    const label = labels[field] ?? field[0].toUpperCase() + field.slice(1).replace(/[._]/g, " ");
    const shown = /^[a-z]+_[0-9a-f]{28}$/.test(value) ? tailOf(value) : value;
    if (value === "True") return label;
    return `${field.startsWith("require.") ? `Required ${label.toLowerCase()}` : label}: ${shown}`;
  };
  return {
    title: element("span", {}, TITLES[kind] ?? kind, model && ": ", model && named(model), whose({ recipient })),
    facts: [...Object.entries({ ...names, ...chosen }).map(fact), drawn === "uploaded" && UNOWNED],
  };
}

export const isLive = (job) => ["queued", "running"].includes(job.status);

export function jobRow(job, actions) {
  const labels = labelsFor(job.kind);
  const mayCancel = job.is_own || actions.remove;
  return row(job, {
    ...about(job),
    state: job.waiting ? "waiting" : job.finding ?? (job.certificate ? "none" : job.status),
    below: [
      isLive(job) && element("div", { className: "progress" }, element("progress", { ariaLabel: "Progress" }), element("small", {})),
      note("warn", job.waiting ?? job.error?.detail, labels),
      job.outcome && element("p", { className: "outcome" }, job.outcome),
      remarks("on the result", job.warnings, labels, { open: job.finding === "not_detected" }),
      (job.files.length > 0 || Object.keys(job.made).length > 0) && element("div", { className: "files" },
        ...Object.entries(job.made).map(([field, id]) => button(MADE[field], actions.saveUpload, id, job.chosen.recipient)),
        ...job.files.map((name) => button(`Save ${name}`, actions.saveOutput, job.id, name))),
    ],
    buttons: [
      job.certificate && button("Report", actions.openReport, job.certificate),
      isLive(job)
        ? mayCancel && button("Cancel", actions.cancel, job.id)
        : button("Delete", actions.remove, job.id, `this job${job.files.length ? ` and its ${job.files.join(" and ")}` : ""}`),
    ],
  });
}

export function certificateRow(certificate, actions, ticked) {
  const { id, kind, revoked } = certificate;
  const disabled = Boolean(revoked) || !["certify_watermark", "certify_inputs"].includes(kind);
  return row(certificate, {
    lead: element("input", { type: "checkbox", value: id, disabled, checked: ticked.has(id), ariaLabel: `Compare ${nameOf(certificate)}` }),
    ...about(certificate),
    state: revoked ? "revoked" : certificate.verdict ?? "none",
    buttons: [button("Report", actions.openReport, id), !revoked && button("Revoke", actions.revoke, id, nameOf(certificate))],
  });
}

export const fingerprintRow = (fingerprint) => row(fingerprint, {
  title: named(fingerprint.recipient),
  facts: [`Copy number ${fingerprint.serial}`, `Original's SHA-256 ${fingerprint.original_sha256.slice(0, 8)}…`],
  state: fingerprint.status,
  buttons: [],
});
