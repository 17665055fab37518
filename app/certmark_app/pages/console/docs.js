// /docs: Swagger UI, with forms that start empty and examples that name the project's own uploads.

const base = new URL(".", location).href;
const PLACEHOLDER = /<newest [a-z ]+>/g;
const NOUNS = {
  models: "model", datasets: "data set", properties: "property", jobs: "job",
  certificates: "certificate", fingerprints: "fingerprint",
};

/** For each placeholder: the list to look in, and what to take from the newest row that has it. */
const NEWEST = {
  model: ["models?status=ready", (row) => row.id],
  "data set": ["datasets?status=ready", (row) => row.labels === "uploaded" && row.file !== "mark.npz" && row.id],
  triggers: ["datasets?status=ready", (row) => row.labels === "committed" && row.id],
  property: ["properties?status=ready", (row) => row.id],
  job: ["jobs?limit=1", (row) => row.id],
  "job with evidence": ["jobs?status=succeeded", (row) => row.files.includes("evidence.zip") && row.id],
  certificate: ["certificates?limit=1", (row) => row.id],
  "watermark certificate": ["certificates?kind=certify_watermark&revoked=false&limit=1", (row) => row.id],
  fingerprint: ["fingerprints?limit=20", (row) => row.status === "issued" && row.id],
  copy: ["jobs?kind=fingerprint&status=succeeded&limit=1", (row) => row.made.model],
  original: ["jobs?kind=fingerprint&status=succeeded&limit=1", (row) => row.model],
  mark: ["jobs?kind=mark_scores&status=succeeded&limit=1", (row) => row.made.mark],
};

const get = async (path, headers) => (await fetch(`${base}v1/${path}`, { headers })).json();

async function newest(what, headers) {
  if (what.startsWith("exported ")) {
    const exported = await get(`fingerprints/${await newest("fingerprint", headers)}/secret`, headers);
    return exported[what.slice("exported ".length)];
  }
  const [list, idOf] = NEWEST[what] ?? [];
  return list && (await get(`summaries/${list}`, headers)).items?.map(idOf).find(Boolean);
}

/** A placeholder with nothing behind it stays, and the service's answer then names it. */
async function filledIn(text, headers) {
  for (const placeholder of new Set(text.match(PLACEHOLDER))) {
    const found = await newest(placeholder.slice("<newest ".length, -1), headers);
    if (found) text = text.replaceAll(placeholder, () => JSON.stringify(found).slice(1, -1));
  }
  return text;
}

async function prepared(request) {
  const headers = { Authorization: request.headers.Authorization ?? "" };
  const url = request.url.replace(/%3Cnewest[a-z%20]+%3E/g, decodeURIComponent);
  request.url = await filledIn(url, headers);
  if (typeof request.body === "string") request.body = await filledIn(request.body, headers);
  if (request.body instanceof FormData) {
    for (const [name, value] of [...request.body]) if (value === "") request.body.delete(name);
  }
  return request;
}

/** The service reads every option from text. Of any other type, Swagger UI makes a value up. */
function emptyForm(form) {
  for (const [name, field] of Object.entries(form.properties)) {
    const choices = field.anyOf?.find((each) => each.enum)?.enum;
    const description = [field.description, choices && `One of: ${choices.join(", ")}.`].filter(Boolean).join(" ");
    form.properties[name] = name === "file"
      ? { type: "array", items: { type: "string", format: "binary" }, example: [""] }
      : { type: "string", description, example: "" };
  }
}

/** Only reading is aimed at the newest row. Whoever deletes or revokes must type the id. */
function offerIds(path, { parameters = [] }) {
  for (const parameter of parameters) {
    if (parameter.name === "with") parameter.example = ["<newest watermark certificate>"];
    if (parameter.in !== "path") continue;
    const noun = { outputs: "job with evidence", comparison: "watermark certificate" }[path.split("/")[4]];
    parameter.example = parameter.name === "id" ? `<newest ${noun ?? NOUNS[path.split("/")[2]]}>` : "evidence.zip";
  }
}

const spec = await (await fetch("openapi.json")).json();
spec.servers = [{ url: base.slice(0, -1) }];
for (const name of ["ModelForm", "DatasetForm", "PropertyForm"]) emptyForm(spec.components.schemas[name]);
for (const [path, methods] of Object.entries(spec.paths)) offerIds(path, methods.get ?? {});
spec.components.schemas.Revocation.example = { reason: "Certified by mistake" };
spec.components.schemas.FingerprintFile.example = Object.fromEntries(
  ["secret", "salt", "envelope"].map((field) => [field, `<newest exported ${field}>`]),
);
SwaggerUIBundle({
  spec,
  dom_id: "#api",
  deepLinking: true,
  tryItOutEnabled: true,
  validatorUrl: null,
  defaultModelsExpandDepth: 0,
  requestInterceptor: prepared,
});
