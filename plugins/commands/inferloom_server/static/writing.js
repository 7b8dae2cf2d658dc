// Chat, translation and plain completion: a question, and an answer that streams in.

import { events } from "./api.js";
import { byId, element, notify } from "./dom.js";

export const MODES = {
  Chat: "Ask something",
  Translate: "A text to translate",
  Complete: "The start of a text",
};

const SCHEMA_EXAMPLE = {
  type: "object",
  properties: { answer: { type: "string" } },
  required: ["answer"],
};
const constraints = {
  "": "",
  json_schema: JSON.stringify(SCHEMA_EXAMPLE, null, 2),
  grammar: 'root ::= "Yes." | "No."',
  regex: "[0-9]{4}",
};

// Closer to the end than this, the view follows the answer.
const FOLLOW_PIXELS = 60;

let model, mode, running;
let history = [];

export function show(chosenModel, chosenMode) {
  [model, mode] = [chosenModel, chosenMode];
  for (const field of document.querySelectorAll("[data-mode]")) {
    field.hidden = field.dataset.mode !== mode;
  }
  byId("message").placeholder = MODES[mode];
  byId("writing").hidden = false;
  showHint();
}

export function hide() {
  clear();
  byId("writing").hidden = true;
}

function clear() {
  running?.abort();
  history = [];
  byId("turns").replaceChildren();
}

function showHint() {
  const prefix = mode === "Translate" && byId("prefix").value;
  byId("hint").textContent = prefix || "Shift+Enter for a new line";
}

function options() {
  const number = (id) => (byId(id).value === "" ? null : byId(id).valueAsNumber);
  const chosen = { model, temperature: number("temperature"), max_tokens: number("max-tokens") };
  const kind = byId("constraint-kind").value;
  if (kind) chosen[kind] = kind === "json_schema" ? parsedSchema() : constraints[kind];
  return chosen;
}

function parsedSchema() {
  try {
    return JSON.parse(constraints.json_schema);
  } catch (error) {
    throw new Error(`The schema is not JSON: ${error.message}`);
  }
}

function answerTo(text, signal) {
  if (mode === "Chat") {
    const system = byId("system").value.trim();
    const opening = system ? [{ role: "system", content: system }] : [];
    const messages = [...opening, ...history, { role: "user", content: text }];
    return events("v1/chat/completions", { ...options(), messages }, signal);
  }
  const prompt = mode === "Translate" ? `${byId("prefix").value} ${text}`.trim() : text;
  return events("v1/completions", { ...options(), prompt, parse_special: false }, signal);
}

function speed(count, perSecond) {
  const tokens = `${count} token${count === 1 ? "" : "s"}`;
  return perSecond ? `${tokens} · ${perSecond.toFixed(1)} tokens/s` : tokens;
}

async function fill(answer, figures, stream) {
  const turns = byId("turns");
  let count = 0;
  let started;
  for await (const { choices, timings } of stream) {
    const follows = turns.scrollHeight - turns.scrollTop - turns.clientHeight < FOLLOW_PIXELS;
    const text = choices[0].text ?? choices[0].delta.content;
    if (text) {
      answer.append(text);
      started ??= performance.now();
      figures.textContent = speed(count + 1, (1000 * count) / (performance.now() - started));
      count += 1;
    }
    if (timings) {
      figures.textContent = speed(timings.predicted_n, timings.predicted_per_second);
      if (choices[0].finish_reason === "length") figures.append(" · cut at the limit");
    }
    if (follows) turns.scrollTop = turns.scrollHeight;
  }
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  byId("turns").ariaBusy = String(Boolean(running));
}

async function ask(text) {
  const question = element("p", { className: "question", dir: "auto" }, text);
  const answer = element("p", { className: "answer", dir: "auto" });
  const figures = element("p", { className: "figures quiet" }, "Waiting…");
  const turn = element("article", {}, question, answer, figures);
  byId("turns").append(turn);
  byId("turns").scrollTop = byId("turns").scrollHeight;
  byId("message").value = "";
  notify("");
  setRunning(new AbortController());
  try {
    await fill(answer, figures, answerTo(text, running.signal));
  } catch (error) {
    if (!running.signal.aborted) notify(error.message, { isError: true });
    figures.append(" · stopped");
    if (!answer.textContent && turn.isConnected) {
      turn.remove();
      byId("message").value ||= text;
    }
  }
  if (turn.isConnected) {
    history.push({ role: "user", content: text });
    history.push({ role: "assistant", content: answer.textContent });
  }
  setRunning(undefined);
}

byId("ask").onsubmit = (event) => {
  event.preventDefault();
  if (!running) ask(byId("message").value);
};
byId("message").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("ask").requestSubmit();
  }
};
byId("stop").onclick = () => running?.abort();
byId("clear").onclick = clear;
byId("prefix").oninput = showHint;
byId("constraint-kind").onchange = ({ target }) => {
  Object.assign(byId("constraint"), { value: constraints[target.value], hidden: !target.value });
};
byId("constraint").oninput = ({ target }) => {
  constraints[byId("constraint-kind").value] = target.value;
};
byId("settings").open = matchMedia("(min-width: 50rem)").matches;
