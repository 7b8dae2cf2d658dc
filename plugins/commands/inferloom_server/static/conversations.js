// The saved conversations, and their list. A conversation's `steps` each hold the `versions` of one
// turn, from editing it or asking again, and say which is `shown`.

import { button, byId, element, notify } from "./dom.js";
import * as store from "./store.js";

const ENTRY = "conversation ";
const TITLE_CHARACTERS = 80;

export const turnOf = ({ versions, shown }) => versions[shown];

export function create(steps = []) {
  const name = ENTRY + crypto.getRandomValues(new Uint32Array(2)).join("-");
  return { name, changed: Date.now(), draft: "", steps };
}

export const load = (name) => (name && store.read(name)) || undefined;

// Each tab returns to its own conversation, and a new tab to the one that was last in use.
export function lastUsed() {
  return load(store.read("current", "sessionStorage") ?? store.read("current")) ?? create();
}

export function markUsed({ name }) {
  for (const storage of ["sessionStorage", "localStorage"]) store.write("current", name, storage);
}

export function save(conversation) {
  const { name, steps, draft, isDeleted } = conversation;
  if (isDeleted) return; // an answer that was running still ends
  if (steps.length || draft) store.write(name, conversation);
  else if (load(name)) store.remove(name);
}

// `open` is given the conversation to show, which may be the current one again. `running` is the
// one that is being answered, if any: like `current`, it is newer than its saved copy.
export function showList(current, running, open) {
  const saved = store.namesStarting(ENTRY).map(load).filter(Boolean);
  saved.sort((first, second) => second.changed - first.changed);
  byId("past").replaceChildren(...saved.map((each) => row(each, current, running, open)));
}

function row({ name, steps, draft }, current, running, open) {
  const isCurrent = name === current.name;
  const title = (steps.length ? turnOf(steps[0]).question : draft).slice(0, TITLE_CHARACTERS);
  const latest = () => [current, running].find((each) => each?.name === name) ?? load(name);
  const discard = () => {
    const conversation = latest();
    conversation.isDeleted = true;
    store.remove(name);
    open(isCurrent ? create() : current, { staysOpen: true });
    const undo = () => {
      delete conversation.isDeleted;
      save(conversation);
      open(conversation);
    };
    notify("The chat is deleted.", { action: button("Undo", undo) });
  };
  return element(
    "li",
    { ariaCurrent: String(isCurrent) },
    button(title, () => open(latest() ?? create()), { dir: "auto" }),
    button("×", discard, { ariaLabel: `Delete ${title}`, title: "Delete" }),
  );
}
