// One row for each upload, job and certificate. Figures are left to the reports.

import { isUnsettled } from "./collection.js";
import { element, prose } from "./dom.js";

const KINDS = {
  fingerprint: "Fingerprint a copy",
  certify_fingerprint: "Certify a fingerprint",
  trace: "Trace a suspect",
  certify_watermark: "Certify a watermark",
  certify_inputs: "Certify inputs",
  certify_property: "Certify a property",
  recheck: "Recheck a certificate",
  make_triggers: "Make triggers",
  embed: "Embed a watermark",
  attack: "Attack",
  verify_ownership: "Test ownership",
  mark_scores: "Mark the scores",
  verify_scores: "Test for extraction",
  train_robust: "Robust training",
  inspect: "Inspect",
};
const BADGES = {
  pending: ["Reading", "live"],
  queued: ["Queued", "live"],
  running: ["Running", "live"],
  waiting: ["Waiting", "warn"],
  succeeded: ["Finished", "none"],
  cancelled: ["Cancelled", "none"],
  failed: ["Error", "warn"],
  rejected: ["Rejected", "warn"],
  pass: ["Pass", "pass"],
  fail: ["Fail", "fail"],
  revoked: ["Revoked", "fail"],
  none: ["No verdict", "none"],
};
const TIME = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export const nameOf = ({ name, file }) => name ?? file;
export const tailOf = (id) => `…${id.slice(-6)}`;

const counted = (count, what) => `${count.toLocaleString("en")} ${what}`;
const badge = (state) => element("span", { className: `badge ${BADGES[state][1]}` }, BADGES[state][0]);
const note = (tone, message) => message && element("p", { className: `note ${tone}` }, ...prose(message));
const button = (label, onclick) => element("button", { onclick }, label);

function row(item, { lead, title, facts, ends, below = [] }) {
  const time = TIME.format(new Date(item.created_at)).replaceAll(" ", "\u00a0");
  const about = [...facts, time].filter(Boolean).join("\u00a0· ");
  const text = element("div", { className: "text" },
    element("b", {}, element("bdi", {}, title)), element("small", { title: item.id }, about));
  return element("li", { id: item.id },
    element("div", { className: "line" }, lead, text, element("div", { className: "ends" }, ...ends)),
    ...below);
}

function remarks({ assumptions = [], repairs, warnings }) {
  const notices = [...warnings, ...assumptions, ...repairs];
  return notices.length > 0 && element("details", { open: warnings.length > 0 },
    element("summary", {}, `${notices.length === 1 ? "A note" : counted(notices.length, "notes")} on how it was read`),
    ...notices.map((notice) => note(warnings.includes(notice) ? "warn" : "none", notice.message)));
}

export function uploadRow(upload) {
  const labels = { committed: "labels drawn by the service", uploaded: "uploaded labels" };
  return row(upload, {
    title: nameOf(upload),
    facts: [
      tailOf(upload.id),
      upload.architecture === "none" ? "tensors alone" : upload.architecture ?? upload.format,
      upload.dimension && counted(upload.dimension, "weights"),
      upload.count && counted(upload.count, "inputs"),
      labels[upload.labels],
    ],
    ends: [upload.status !== "ready" && badge(upload.waiting ? "waiting" : upload.status)],
    below: [note("warn", upload.waiting ?? upload.error?.detail), remarks(upload)],
  });
}

/** A job that succeeded may have proved nothing, so only a certificate's row gives a verdict. */
export function jobRow(job, model, { cancel, openReport }) {
  const isLive = isUnsettled(job);
  return row(job, {
    title: KINDS[job.kind] ?? job.kind,
    facts: [model],
    ends: [
      badge(job.waiting ? "waiting" : job.status),
      isLive && button("Cancel", () => cancel(job.id)),
      job.certificate && button("Report", () => openReport(job.certificate)),
    ],
    below: [
      isLive && element("div", { className: "progress" },
        element("progress", { ariaLabel: "Progress" }), element("small", {})),
      note("warn", job.waiting ?? job.error?.detail),
    ],
  });
}

export function certificateRow(certificate, { openReport }) {
  const { id, kind, method, norm, labels, revoked } = certificate;
  const title = nameOf(certificate);
  const about = [kind.replace(/^certify_/, ""), method?.replace("_", " ")];
  return row(certificate, {
    lead: element("input", { type: "checkbox", value: id, disabled: Boolean(revoked), ariaLabel: `Compare ${title}` }),
    title,
    facts: [
      tailOf(id),
      about.filter(Boolean).join(", "),
      norm && `ℓ${norm === "inf" ? "∞" : norm}`,
      labels === "uploaded" && "uploaded labels",
    ],
    ends: [badge(revoked ? "revoked" : certificate.verdict ?? "none"), button("Report", () => openReport(id))],
  });
}
