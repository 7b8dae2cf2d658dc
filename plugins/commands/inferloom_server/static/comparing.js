// Scores lines of text: by their embeddings' nearness to a query, by a reranker, or by their labels.

import { call } from "./api.js";
import { byId, element, notify } from "./dom.js";
import * as store from "./store.js";

export const MODES = {
  Similarity: { measure: "Cosine of the embeddings", score: cosines, hasQuery: true },
  Rerank: { measure: "The reranker's score", score: relevances, hasQuery: true },
  Classify: { measure: "Each text's labels or entities", score: labels, hasQuery: false },
};

const EUCLIDEAN = 2;
const TEXTS_AT_ONCE = 32;
const LABELS_SHOWN = 3;

let model, mode, running;

export function show(chosenModel, chosenMode) {
  if (chosenModel.id !== model?.id || MODES[chosenMode] !== mode) forget();
  [model, mode] = [chosenModel, MODES[chosenMode]];
  byId("measure").textContent = mode.measure;
  byId("run").textContent = mode.hasQuery ? "Compare" : "Classify";
  byId("query-label").hidden = byId("query").disabled = !mode.hasQuery;
  byId("comparing").hidden = false;
  byId(mode.hasQuery ? "query" : "texts").focus();
}

export function hide() {
  byId("comparing").hidden = true;
}

function forget() {
  running?.abort();
  byId("busy").hidden = true;
  byId("ranking").replaceChildren();
}

// The query goes last, so that an index in an error is a text's own.
async function cosines(query, texts, signal) {
  const body = { model: model.id, input: [...texts, query], embd_normalize: EUCLIDEAN };
  const vectors = (await call("v1/embeddings", body, signal)).data.map((each) => each.embedding);
  const asked = vectors.pop();
  return vectors.map((vector) => {
    const score = vector.reduce((sum, value, place) => sum + value * asked[place], 0);
    return { score, share: score };
  });
}

async function relevances(query, documents, signal) {
  const { results } = await call("v1/rerank", { model: model.id, query, documents }, signal);
  results.sort((first, second) => first.index - second.index);
  return results.map(({ relevance_score: score }) => ({ score, share: 1 / (1 + Math.exp(-score)) }));
}

async function labels(query, input, signal) {
  const { data } = await call("v1/classify", { model: model.id, input }, signal);
  return data.map(({ labels, entities }) => {
    const found = entities
      ? entities.map(({ text, label }) => `${text} (${label})`)
      : labels.slice(0, LABELS_SHOWN).map(({ label, score }) => `${label} ${score.toFixed(3)}`);
    return { found: found.join(", ") || "No entities" };
  });
}

function row({ text, score, share, found }) {
  return element(
    "li",
    { className: found ? "labelled" : "" },
    element("span", { dir: "auto" }, text),
    element("output", {}, found ?? score.toFixed(3)),
    !found && element("progress", { value: share, ariaHidden: "true" }),
  );
}

// The server counts a request's inputs, and advises options that this page does not have.
function inOwnWords({ message, code }, lines) {
  const [opening = "", index] = message.match(/^Input at index (\d+): /) ?? [];
  const place = lines[index] ? `Line ${lines[index].number}` : "The query";
  if (code === "context_length_exceeded") {
    return `${place} is too long for this model, which takes ${model.meta.n_ctx} tokens.`;
  }
  return opening ? `${place}: ${message.slice(opening.length)}` : message;
}

async function compare(signal) {
  const numbered = byId("texts").value.split("\n").map((text, index) => ({ text, number: index + 1 }));
  const lines = numbered.filter(({ text }) => text.trim());
  for (let done = 0; done < lines.length; done += TEXTS_AT_ONCE) {
    byId("done").textContent = `Working: ${done} of ${lines.length}`;
    Object.assign(byId("progress"), { max: lines.length, value: done });
    const some = lines.slice(done, done + TEXTS_AT_ONCE);
    const texts = some.map(({ text }) => text);
    const results = await mode.score(byId("query").value, texts, signal).catch((error) => {
      throw new Error(inOwnWords(error, some));
    });
    results.forEach((result, index) => Object.assign(some[index], result));
  }
  return mode.hasQuery ? lines.sort((first, second) => second.score - first.score) : lines;
}

byId("compare").onsubmit = async (event) => {
  event.preventDefault();
  forget();
  notify("");
  const { signal } = (running = new AbortController());
  byId("busy").hidden = false;
  try {
    const results = await compare(signal);
    if (!signal.aborted) byId("ranking").replaceChildren(...results.map(row));
  } catch (error) {
    if (!signal.aborted) notify(error.message, { isError: true });
  }
  if (!signal.aborted) byId("busy").hidden = true;
};
byId("compare").oninput = forget;
addEventListener("keydown", ({ key }) => {
  if (key === "Escape" && !byId("busy").hidden) forget();
});
for (const id of ["query", "texts"]) store.keep(byId(id));
