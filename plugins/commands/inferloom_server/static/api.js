// Paths are relative, so that the page also works under a proxy's prefix.

import * as store from "./store.js";

// Tells of "locked" and "lost", so that the page can ask for a key or wait for the server.
export const server = new EventTarget();

// Only for as long as the tab lives.
let key = store.read("key", "sessionStorage") ?? "";

export function useKey(given) {
  store.write("key", (key = given), "sessionStorage");
}

// JSON that is sent as it was typed. Parsing it would round large numbers.
export class Typed {
  constructor(text) {
    this.text = text;
  }
}

function encoded(body) {
  const fields = Object.entries(body).filter(([, value]) => value !== undefined);
  const text = (value) => (value instanceof Typed ? value.text : JSON.stringify(value));
  return `{${fields.map(([name, value]) => `${text(name)}:${text(value)}`).join(",")}}`;
}

function lost(message, signal) {
  if (!signal?.aborted) server.dispatchEvent(new Event("lost"));
  return new Error(message);
}

function refused(status, { message, code } = {}) {
  if (status === 401) {
    server.dispatchEvent(new Event("locked"));
    message = "The server needs its API key.";
  }
  const error = new Error(message ?? `The server answered with ${status}.`);
  return Object.assign(error, { status, code });
}

async function request(path, body, signal) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const posted = body && { method: "POST", body: encoded(body) };
  const response = await fetch(path, { headers, signal, ...posted }).catch(() => {
    throw lost("The server cannot be reached.", signal);
  });
  if (response.ok) return response;
  throw refused(response.status, (await response.json().catch(() => null))?.error);
}

export async function call(path, body, signal) {
  return (await request(path, body, signal)).json().catch(() => {
    throw lost("The connection to the server was lost.", signal);
  });
}

export async function* events(path, body, signal) {
  const response = await request(path, { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(() => ({ done: true }));
  let unfinished = "";
  for (let piece = await next(); !piece.done; piece = await next()) {
    const lines = (unfinished + piece.value).split("\n\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith(":")) continue; // a keep-alive
      const data = line.slice("data: ".length);
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw lost("The connection to the server was lost before the answer ended.", signal);
}
