// The jobs that the console offers, and what each one's form asks.

const pick = (from) => (name, label, more) => ({ name, label, from, required: true, ...more });
const [model, data, property] = ["models", "datasets", "properties"].map(pick);
const text = (name, label, placeholder = "", more = {}) => ({ name, label, placeholder, ...more });
const tick = (name, label, value = "true") => ({ name, label, value });
const choice = (name, label, options) => ({ name, label, options });
const OPTIONAL = { required: false };

const MODEL = model("model", "Model");
const TRIGGERS = data("triggers", "Triggers");
const TEST_DATA = data("test_dataset", "Test data", OPTIONAL);
const SUSPECT = [
  model("model", "Suspect", OPTIONAL),
  text("endpoint", "Suspect's URL", "In place of a file: …/invocations"),
];

/** A list among `fields` is one row. `more` is folded away, and `pass` is the requirement. */
export const TASKS = {
  fingerprint: {
    group: "Mark a model", title: "Fingerprint a copy",
    about: "Makes one recipient's copy, with a secret pattern in its weights. Keep the original.",
    fields: [model("model", "Original"), text("recipient", "Recipient", "", { required: true }), TEST_DATA],
    more: [
      text("strength", "Strength", "auto"),
      data("dataset", "Training data", OPTIONAL),
      data("probes", "Probes", OPTIONAL),
      data("triggers", "Triggers to keep", OPTIONAL),
    ],
  },
  make_triggers: {
    group: "Mark a model", title: "Make triggers",
    about: "Makes secret inputs with random labels. Embed them next.",
    fields: [MODEL, text("name", "Name", "", { required: true }), data("source", "Data to resemble", OPTIONAL)],
  },
  embed: {
    group: "Mark a model", title: "Embed triggers",
    about: "Trains a new model that gives the triggers their labels.",
    fields: [MODEL, TRIGGERS, data("dataset", "Training data"), TEST_DATA],
    more: [[text("epochs", "Epochs", "auto"), text("noise_std", "Noise", "auto")]],
  },
  mark_scores: {
    group: "Mark a model", title: "Mark the scores",
    about: "Hides a secret wave in the scores that you serve. A model that learns from them inherits it.",
    fields: [MODEL, data("probes", "Probes")],
    more: [text("amplitude", "Amplitude", "0.05")],
  },
  certify_fingerprint: {
    group: "Certify", title: "Certify a fingerprint",
    about: "Proves that a copy's fingerprint outlasts every small change to its weights.",
    fields: [model("model", "Copy"), text("norm", "Norm", "2")],
    pass: [[text("require.radius", "Radius"), text("require.relative_radius", "Relative radius")]],
  },
  certify_watermark: {
    group: "Certify", title: "Certify triggers",
    about: "Proves that a model keeps its triggers under every small change to its weights.",
    fields: [
      MODEL,
      TRIGGERS,
      choice("method", "Method", {
        mollifier: "Mollifier smoothing",
        randomized_smoothing: "Randomized smoothing",
        certified_watermarks: "Certified watermarks",
        interval: "Interval bounds",
      }),
      [text("norm", "Norm", "2"), text("noise_std", "Noise", "auto"), text("samples", "Draws", "1000")],
    ],
    pass: [
      [text("require.ownership_radius", "Ownership radius"), text("require.accuracy", "Share of triggers", "0 to 1")],
      [text("require.radius", "Radius"), text("require.relative_radius", "Relative radius")],
    ],
  },
  certify_inputs: {
    group: "Certify", title: "Certify inputs",
    about: "Proves that a model's answers survive every small change to these inputs.",
    fields: [
      MODEL,
      data("dataset", "Data set"),
      [text("norm", "Norm", "inf"), text("epsilon", "Radius ε", "", { required: true }), text("sample", "Inputs", "all")],
      tick("unit", "ε is in standard deviations", "std"),
      tick("search", "Find each input's largest radius"),
    ],
    more: [
      choice("method", "Method", { "": "Bounds", smoothing: "Smoothing" }),
      [text("noise_std", "Noise", "For smoothing"), text("samples", "Noisy copies", "For smoothing")],
      text("branch", "Seconds of search for each open input", "none"),
    ],
    pass: [text("require.accuracy", "Share of inputs", "0 to 1")],
  },
  certify_property: {
    group: "Certify", title: "Certify a property",
    about: "Proves a VNN-LIB property, or finds an input that violates it.",
    fields: [MODEL, property("property", "Property"), text("timeout", "Seconds", "60")],
  },
  trace: {
    group: "Test a suspect", title: "Trace a fingerprint",
    about: "Finds whose copy of the original a suspect came from.",
    fields: [...SUSPECT, model("original", "Original")],
  },
  verify_ownership: {
    group: "Test a suspect", title: "Test for triggers",
    about: "Tests whether a suspect gives your triggers their labels.",
    fields: [...SUSPECT, TRIGGERS, tick("any_class_order", "Its classes may be in any order")],
  },
  verify_scores: {
    group: "Test a suspect", title: "Test for extraction",
    about: "Tests whether a suspect was trained on your marked scores.",
    fields: [...SUSPECT, data("mark", "Mark")],
  },
  inspect: {
    group: "Look first", title: "Inspect a model",
    about: "Measures a model's accuracy, which shows whether it was read rightly.",
    fields: [MODEL, data("dataset", "Data set", OPTIONAL)],
  },
};

/** Every kind of job, those that only the API starts included. */
export const TITLES = {
  ...Object.fromEntries(Object.entries(TASKS).map(([kind, { title }]) => [kind, title])),
  attack: "Attack",
  train_robust: "Robust training",
  recheck: "Recheck a certificate",
};

export const mayUse = (role, kind) => role === "owner" || kind.startsWith("certify_");
