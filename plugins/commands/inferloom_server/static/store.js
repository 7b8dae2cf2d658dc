// What outlives a reload, in the browser's own storage. Each conversation is an entry of its own,
// so that tabs do not overwrite each other's.

import { notify } from "./dom.js";

const VERSION = 1;
const PREFIX = `inferloom ${location.pathname} `;

export function read(name, storage = "localStorage") {
  try {
    const entry = JSON.parse(window[storage].getItem(PREFIX + name));
    if (entry === null || entry.version === VERSION) return entry?.value;
    notify("A newer version of this page saved something here, which is left alone.");
  } catch {
    notify("Something that was saved in this browser cannot be read.", { isError: true });
  }
}

export function write(name, value, storage = "localStorage") {
  try {
    window[storage].setItem(PREFIX + name, JSON.stringify({ version: VERSION, value }));
  } catch {
    const text = "The browser's storage is full or off, so a reload would lose this. Delete a chat.";
    notify(text, { isError: true });
  }
}

export function remove(name) {
  localStorage.removeItem(PREFIX + name);
}

export function namesStarting(start) {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX + start));
    return keys.map((key) => key.slice(PREFIX.length));
  } catch {
    return []; // `read` has said so
  }
}

export function onChangeInOtherTab(listener) {
  addEventListener("storage", ({ key }) => {
    if (key?.startsWith(PREFIX)) listener(key.slice(PREFIX.length));
  });
}

// Keeps a form field's value under its id.
export function keep(field) {
  field.value = read(`field ${field.id}`) ?? field.value;
  field.addEventListener("input", () => write(`field ${field.id}`, field.value));
}
