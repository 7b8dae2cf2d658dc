// One turn on the screen: the question, the thought, the answer, its calls, and what can be done.

import { turnOf } from "./conversations.js";
import { button, copyButton, element } from "./dom.js";
import { codeBlock, showMarkdown } from "./markdown.js";

export function submitOnEnter(box) {
  box.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      box.form.requestSubmit();
    }
  });
}

// `actions` has `redo(question)`, `choose(version)` and, for the last turn, `answerCalls(results)`.
export function turnView(step, actions) {
  const turn = turnOf(step);
  const asked = turn.results?.map(({ name, text }) => `${name} gave: ${text}`).join("\n");
  const prefix = turn.prefix && element("span", { className: "quiet" }, `${turn.prefix} `);
  const question = element("p", { className: "question", dir: "auto" }, prefix, asked ?? turn.question);
  const parts = {
    dropped: element("p", { className: "dropped quiet" }),
    thought: element("p", { dir: "auto" }),
    answer: element("div", { className: `answer ${turn.style}`, dir: "auto" }),
    calls: element("form", { className: "calls" }),
    error: element("p", { className: "error", role: "alert" }),
    figures: element("span", { className: "figures" }),
  };
  const fold = element("details", {}, element("summary", {}, "Thought"), parts.thought);
  const footer = element(
    "footer",
    { className: "quiet" },
    parts.figures,
    copyButton(() => turn.answer),
    !asked && button("Edit", () => edit(question, turn, actions.redo), { className: "asks" }),
    button("Ask again", () => actions.redo(turn.question), { className: "asks" }),
    step.versions.length > 1 && versionButton(step, actions.choose),
  );
  const { dropped, answer, calls, error } = parts;
  const view = element("article", {}, question, dropped, fold, answer, calls, error, footer);
  view.update = () => {
    fold.hidden = !turn.thought;
    fill(parts, turn, actions.answerCalls);
  };
  view.update();
  return view;
}

function fill({ dropped, thought, answer, calls, error, figures }, turn, answerCalls) {
  const oldest = turn.dropped === 1 ? "The oldest turn was" : `The ${turn.dropped} oldest turns were`;
  dropped.textContent = turn.dropped ? `${oldest} left out, to fit the model's context.` : "";
  thought.textContent = turn.thought;
  if (turn.style === "markdown") showMarkdown(answer, turn.answer);
  else answer.textContent = turn.answer;
  showCalls(calls, turn, turn.ending === "tool_calls" && answerCalls);
  error.textContent = turn.error ?? "";
  const ending = { length: "cut at the limit", stopped: "stopped" }[turn.ending];
  figures.textContent = [turn.figures, ending].filter(Boolean).join(" · ");
  figures.title = turn.model;
}

function showCalls(form, { calls }, answerCalls) {
  const boxes = calls.map(({ name }) => {
    return element("textarea", { rows: 1, ariaLabel: `Result of ${name}`, placeholder: "Its result" });
  });
  form.replaceChildren(
    ...calls.flatMap(({ name, arguments: given }, index) => {
      return [codeBlock(given, `Calls ${name}`), ...(answerCalls ? [boxes[index]] : [])];
    }),
    ...(answerCalls ? [element("button", { className: "asks" }, "Give results")] : []),
  );
  boxes.forEach(submitOnEnter);
  form.onsubmit = (event) => {
    event.preventDefault();
    answerCalls(calls.map(({ id, name }, index) => ({ id, name, text: boxes[index].value })));
  };
}

function versionButton({ versions, shown }, choose) {
  const next = () => choose((shown + 1) % versions.length);
  const properties = { className: "asks repeats", title: "Show the next version" };
  return button(`Version ${shown + 1} of ${versions.length}`, next, properties);
}

function edit(question, turn, redo) {
  if (!question.isConnected) return;
  const box = element("textarea", { value: turn.question, rows: 3, ariaLabel: "Edited message" });
  const cancel = () => {
    form.replaceWith(question);
    document.getElementById("message").focus();
  };
  const buttons = [element("button", { className: "primary" }, "Save"), button("Cancel", cancel)];
  const form = element("form", {}, box, element("div", { className: "actions" }, ...buttons));
  form.onsubmit = (event) => {
    event.preventDefault();
    if (box.value.trim()) redo(box.value);
  };
  form.onkeydown = ({ key }) => key === "Escape" && cancel();
  submitOnEnter(box);
  question.replaceWith(form);
  box.focus();
}
