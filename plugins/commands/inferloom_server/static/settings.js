// The settings panel, and the fields of a request that it stands for.

import { Typed } from "./api.js";
import { button, byId, element } from "./dom.js";
import * as store from "./store.js";

const SCHEMA_EXAMPLE = {
  type: "object",
  properties: { answer: { type: "string" } },
  required: ["answer"],
};
const EXAMPLES = {
  json_schema: JSON.stringify(SCHEMA_EXAMPLE, null, 2),
  grammar: 'root ::= "Yes." | "No."',
  regex: "[0-9]{4}",
};
const T5_PREFIX = "translate English to German:";
const NAMES_ITS_TASK =
  /^\s*(<2[\w-]+>|translate\b[^:\n]{0,60}:|(summari[sz]e|question|(cola|sst2|stsb|mrpc|mnli|qnli|qqp|rte) \w+):)/i;

const kind = byId("constraint-kind");
let model, mode;

// A constraint belongs to one task, and a prefix or a language to one model.
const SCOPES = {
  "constraint-kind": () => mode,
  constraint: () => kind.value,
  prefix: () => model.id,
  source: () => model.id,
  target: () => model.id,
};

export class WrongField extends Error {
  constructor(field, message) {
    super(message);
    this.field = field;
  }

  show() {
    this.field.ariaInvalid = "true";
    const problem = element("span", { className: "problem", role: "alert" }, this.message);
    this.field.after(problem);
    this.field.focus();
    problem.scrollIntoView({ block: "nearest" });
  }
}

export function show(chosenModel, chosenMode) {
  [model, mode] = [chosenModel, chosenMode];
  const isT5 = model.meta.architecture === "t5";
  const shown = mode === "Translate" ? (isT5 ? "prefix" : "languages") : mode;
  for (const part of document.querySelectorAll("[data-for]")) {
    part.hidden = part.dataset.for !== shown;
  }
  for (const [id, scope] of Object.entries(SCOPES)) {
    const usual = { constraint: EXAMPLES[kind.value], prefix: isT5 ? T5_PREFIX : "" }[id];
    byId(id).value = store.read(`field ${id} ${scope()}`) ?? usual ?? "";
  }
  byId("constraint-label").hidden = !kind.value;
  showInForce();
}

export const systemMessage = () => byId("system").value.trim();

export function prefixFor(text) {
  return mode === "Translate" && !NAMES_ITS_TASK.test(text) ? byId("prefix").value.trim() : "";
}

// Throws a `WrongField`.
export function requestFields() {
  clearProblems();
  const fields = { temperature: number("temperature"), max_tokens: number("max-tokens") };
  if (kind.value) {
    const field = byId("constraint");
    if (!field.value.trim()) throw new WrongField(field, "Write one, or choose Free text.");
    fields[kind.value] = kind.value === "json_schema" ? json(field) : field.value;
  }
  if (hasTools()) fields.tools = json(byId("tools"));
  if (mode === "Translate") {
    fields.source_language = byId("source").value.trim() || undefined;
    fields.target_language = byId("target").value.trim() || undefined;
  }
  return fields;
}

const hasTools = () => mode === "Chat" && Boolean(byId("tools").value.trim());

function number(id) {
  const field = byId(id);
  if (!field.validity.valid) throw new WrongField(field, field.validationMessage);
  return field.value === "" ? undefined : field.valueAsNumber;
}

function json(field) {
  try {
    JSON.parse(field.value);
  } catch (error) {
    throw new WrongField(field, `This is not JSON: ${error.message}`);
  }
  return new Typed(field.value);
}

function clearProblems() {
  for (const problem of document.querySelectorAll(".problem")) {
    problem.previousSibling.ariaInvalid = null;
    problem.remove();
  }
}

// Beside Send stands whatever shapes the answer, since the panel may be closed.
export function showInForce() {
  const switchOff = () => {
    kind.value = "";
    kind.dispatchEvent(new Event("input"));
    byId("message").focus();
  };
  const name = kind.selectedOptions[0].text;
  const parts = [
    kind.value && button(`${name} ×`, switchOff, { className: "chip", title: "Switch off" }),
    hasTools() && element("span", { className: "chip" }, "Tools"),
    prefixFor(byId("message").value),
  ].filter(Boolean);
  byId("in-force").replaceChildren(...(parts.length ? parts : ["Shift+Enter for a new line"]));
}

for (const id of ["system", "temperature", "max-tokens", "tools"]) store.keep(byId(id));
for (const [id, scope] of Object.entries(SCOPES)) {
  byId(id).addEventListener("input", ({ target }) => {
    store.write(`field ${id} ${scope()}`, target.value);
    if (target === kind) {
      byId("constraint").value = store.read(`field constraint ${kind.value}`) ?? EXAMPLES[kind.value] ?? "";
      byId("constraint-label").hidden = !kind.value;
    }
    showInForce();
  });
}
byId("settings").addEventListener("input", () => {
  clearProblems();
  showInForce();
});
