// Chat, translation and plain completion: a question, and an answer that streams in.

import { events } from "./api.js";
import { fittedChat } from "./context.js";
import * as conversations from "./conversations.js";
import { byId, notify } from "./dom.js";
import * as settings from "./settings.js";
import * as store from "./store.js";
import { submitOnEnter, turnView } from "./turn.js";

export const MODES = {
  Chat: "Ask something",
  Translate: "A text to translate or summarize",
  Complete: "The start of a text",
};

// Closer to the end than this, the view follows the answer.
const FOLLOW_PIXELS = 60;
const SAVE_MILLISECONDS = 1000;
const PANELS = ["conversations", "settings"];
const wide = matchMedia("(min-width: 64rem)");

const [box, log] = [byId("message"), byId("turns")];
let model, mode, current;
// The one answer in the making, which may belong to a conversation that is not shown.
let running;

export function show(chosenModel, chosenMode) {
  [model, mode] = [chosenModel, chosenMode];
  settings.show(model, mode);
  box.placeholder = MODES[mode];
  const wasHidden = byId("writing").hidden;
  byId("writing").hidden = byId("panels").hidden = false;
  if (wasHidden) log.scrollTop = log.scrollHeight;
  box.focus();
}

export function hide() {
  byId("writing").hidden = byId("panels").hidden = true;
}

export function askAgainIfLocked() {
  const last = current.steps.at(-1);
  if (last && conversations.turnOf(last).wasLocked) redo(current.steps.length - 1);
}

function showPanel(id, isShown) {
  byId(id).hidden = !isShown;
  byId(`show-${id}`).ariaExpanded = String(isShown);
  if (wide.matches) store.write(`panel ${id}`, isShown);
  else if (isShown) showPanel(PANELS.find((other) => other !== id), false);
}

function open(conversation, { staysOpen = false } = {}) {
  current = conversation;
  conversations.markUsed(current);
  box.value = current.draft;
  if (!wide.matches && !staysOpen) showPanel("conversations", false);
  notify("");
  settings.showInForce();
  draw();
  box.focus();
}

function draw() {
  const views = current.steps.map((step, index) => {
    const choose = (version) => {
      step.shown = version;
      conversations.save(current);
      draw();
    };
    const isLast = index === current.steps.length - 1;
    const answerCalls = isLast && ((results) => ask({ question: "", results }));
    return turnView(step, { redo: (question) => redo(index, question), choose, answerCalls });
  });
  const top = log.scrollTop;
  log.replaceChildren(...views);
  log.scrollTop = log.dataset.shown === current.name ? top : log.scrollHeight;
  log.dataset.shown = current.name;
  conversations.showList(current, running?.conversation, open);
  showRunning();
}

function showRunning() {
  byId("stop").disabled = !running;
  byId("send").ariaDisabled = log.ariaBusy = String(Boolean(running));
  for (const each of log.querySelectorAll(".asks")) each.disabled = Boolean(running);
}

// Nothing is replaced: the last turn gets a version, and an earlier one a new conversation.
function redo(index, question) {
  const earlier = conversations.turnOf(current.steps[index]);
  const asked = { question: question ?? earlier.question, results: earlier.results };
  ask(asked, (turn) => {
    const isLast = index === current.steps.length - 1;
    if (!isLast) {
      open(conversations.create(structuredClone(current.steps.slice(0, index + 1))));
      notify("This goes on as a new chat. The earlier one is in the list.");
    }
    const { versions } = current.steps[index];
    const isEmpty = !(earlier.answer || earlier.thought || earlier.calls.length);
    if (isEmpty && earlier.question === turn.question) versions.splice(current.steps[index].shown, 1);
    current.steps[index].shown = versions.push(turn) - 1;
  });
}

function append(turn) {
  current.steps.push({ versions: [turn], shown: 0 });
}

function checkedFields() {
  try {
    return settings.requestFields();
  } catch (error) {
    if (!(error instanceof settings.WrongField)) throw error;
    showPanel("settings", true);
    error.show();
  }
}

function styleOf(fields) {
  if (fields.json_schema) return "code";
  return mode === "Chat" && !fields.grammar && !fields.regex ? "markdown" : "plain";
}

async function ask(asked, place = append) {
  const fields = !running && checkedFields();
  if (!fields) return;
  const prefix = settings.prefixFor(asked.question);
  const about = { model: model.id, mode, style: styleOf(fields), prefix };
  // Until it ends it counts as stopped, which is what a reload would make it.
  const turn = { ...asked, ...about, answer: "", thought: "", calls: [], ending: "stopped" };
  notify("");
  place(turn);
  const conversation = Object.assign(current, { changed: Date.now() });
  conversations.save(conversation);
  running = { conversation, turn, stopper: new AbortController() };
  Object.assign(turn, { figures: "Waiting…", ending: undefined });
  draw();
  log.scrollTop = log.scrollHeight;
  box.focus();
  const { signal } = running.stopper;
  try {
    await receive(turn, await answerTo(turn, conversation, fields, signal));
  } catch (error) {
    turn.ending = "stopped";
    if (!signal.aborted) Object.assign(turn, { error: error.message, wasLocked: error.status === 401 });
  }
  if (turn.figures === "Waiting…") turn.figures = "";
  if (turn.ending !== "tool_calls") keepUnfinishedCallsAsText(turn);
  showProgress();
  running = undefined;
  conversations.save(conversation);
  showRunning();
}

// A call that was cut is no JSON, and could not be sent back in a later request.
function keepUnfinishedCallsAsText(turn) {
  for (const call of turn.calls.splice(0)) turn.answer += `\n\n${call.name} ${call.arguments}`;
}

async function answerTo(turn, { steps }, fields, signal) {
  if (turn.mode !== "Chat") {
    const prompt = turn.prefix ? `${turn.prefix} ${turn.question}` : turn.question;
    const body = { ...fields, model: turn.model, prompt, parse_special: false };
    return events("v1/completions", body, signal);
  }
  const isAnswered = ({ mode, answer, calls }) => mode === "Chat" && (answer || calls.length);
  const turns = steps.map(conversations.turnOf).filter((each) => each === turn || isAnswered(each));
  const body = await fittedChat(model, settings.systemMessage(), turns, fields, signal);
  const thoughtApart = { model: turn.model, reasoning_format: "deepseek" };
  return events("v1/chat/completions", { ...body, ...thoughtApart }, signal);
}

function speed(count, perSecond) {
  const tokens = `${count} token${count === 1 ? "" : "s"}`;
  return perSecond ? `${tokens} · ${perSecond.toFixed(1)} tokens/s` : tokens;
}

async function receive(turn, stream) {
  let [count, saved] = [0, performance.now()];
  let started, frame;
  for await (const { choices, timings } of stream) {
    const { text, delta = { content: text }, finish_reason: ending } = choices[0];
    turn.answer += delta.content ?? "";
    turn.thought += delta.reasoning_content ?? "";
    for (const { index, id, function: piece } of delta.tool_calls ?? []) {
      (turn.calls[index] ??= { id, name: piece.name, arguments: "" }).arguments += piece.arguments;
    }
    const now = performance.now();
    if (delta.content || delta.reasoning_content || delta.tool_calls) {
      started ??= now;
      turn.figures = speed(count + 1, (1000 * count) / (now - started));
      count += 1;
    }
    if (timings) turn.figures = speed(timings.predicted_n, timings.predicted_per_second);
    turn.ending = ending ?? turn.ending;
    frame ??= requestAnimationFrame(() => {
      frame = undefined;
      if (running?.turn === turn) showProgress();
    });
    if (now - saved > SAVE_MILLISECONDS) {
      saved = now;
      saveRunning();
    }
  }
}

function showProgress() {
  if (running.conversation !== current) return;
  const follows = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_PIXELS;
  log.lastChild.update();
  if (follows) log.scrollTop = log.scrollHeight;
}

// Saved as a reload would leave it: stopped, with what has come so far.
function saveRunning() {
  if (!running) return;
  const copy = structuredClone(running.conversation);
  const turn = conversations.turnOf(copy.steps.at(-1));
  turn.ending ??= "stopped";
  if (turn.ending !== "tool_calls") keepUnfinishedCallsAsText(turn);
  conversations.save(copy);
}

function stop() {
  running?.stopper.abort();
  box.focus();
}

byId("ask").onsubmit = (event) => {
  event.preventDefault();
  const question = box.value;
  if (!question.trim() || running) return box.focus();
  ask({ question }, (turn) => {
    append(turn);
    box.value = current.draft = "";
    settings.showInForce();
  });
};
box.oninput = () => {
  current.draft = box.value;
  if (running?.conversation === current) saveRunning();
  else conversations.save(current);
  settings.showInForce();
};
submitOnEnter(box);
byId("stop").onclick = stop;
byId("new").onclick = () => open(conversations.create());
addEventListener("keydown", ({ key, isComposing }) => {
  if (key === "Escape" && running && !isComposing) stop();
});
addEventListener("pagehide", saveRunning);
for (const id of PANELS) {
  byId(`show-${id}`).onclick = () => showPanel(id, byId(id).hidden);
  showPanel(id, wide.matches && (store.read(`panel ${id}`) ?? true));
}
wide.onchange = () => {
  for (const id of PANELS) showPanel(id, wide.matches && (store.read(`panel ${id}`) ?? true));
};
store.onChangeInOtherTab((name) => {
  if (name === current.name && running?.conversation !== current) {
    current = conversations.load(name) ?? conversations.create();
    box.value = current.draft;
    draw();
  } else {
    conversations.showList(current, running?.conversation, open);
  }
});

current = conversations.lastUsed();
conversations.markUsed(current);
box.value = current.draft;
draw();
