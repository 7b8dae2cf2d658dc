// Orders texts by how near they are to a query: by their embeddings, or by a reranker's scores.

import { call } from "./api.js";
import { byId, element, notify } from "./dom.js";

export const MODES = {
  Similarity: { measure: "Cosine of the embeddings", score: cosines },
  Rerank: { measure: "The reranker's score", score: relevances },
};

const EUCLIDEAN = 2;

let model, mode, running;

export function show(chosenModel, chosenMode) {
  [model, mode] = [chosenModel, MODES[chosenMode]];
  byId("measure").textContent = mode.measure;
  byId("comparing").hidden = false;
}

export function hide() {
  running?.abort();
  byId("ranking").replaceChildren();
  byId("comparing").hidden = true;
}

async function cosines(query, texts, signal) {
  const body = { model, input: [query, ...texts], embd_normalize: EUCLIDEAN };
  const { data } = await call("v1/embeddings", body, signal);
  const [first, ...others] = data.map(({ embedding }) => embedding);
  return others.map((vector, index) => {
    const score = vector.reduce((sum, value, place) => sum + value * first[place], 0);
    return { index, score, share: score };
  });
}

async function relevances(query, documents, signal) {
  const { results } = await call("v1/rerank", { model, query, documents }, signal);
  return results.map(({ index, relevance_score: score }) => {
    return { index, score, share: 1 / (1 + Math.exp(-score)) };
  });
}

function row(text, { score, share }) {
  return element(
    "li",
    {},
    element("span", { dir: "auto" }, text),
    element("output", {}, score.toFixed(3)),
    element("progress", { value: share, ariaHidden: "true" }),
  );
}

byId("compare").onsubmit = async (event) => {
  event.preventDefault();
  running?.abort();
  const { signal } = (running = new AbortController());
  const texts = byId("texts").value.split("\n").filter((line) => line.trim());
  notify("");
  byId("ranking").replaceChildren();
  try {
    const results = await mode.score(byId("query").value, texts, signal);
    results.sort((first, second) => second.score - first.score);
    byId("ranking").replaceChildren(...results.map((result) => row(texts[result.index], result)));
  } catch (error) {
    if (!signal.aborted) notify(error.message, { isError: true });
  }
};
