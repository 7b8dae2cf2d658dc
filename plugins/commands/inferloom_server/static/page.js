// Keeps in touch with the server, and shows the view that suits the chosen model.

import { call, server, useKey } from "./api.js";
import * as comparing from "./comparing.js";
import { button, byId, element, notify } from "./dom.js";
import * as store from "./store.js";
import * as writing from "./writing.js";

const RETRY_MILLISECONDS = 1000;
const WRONG_KEY = "That key is wrong.";

let models = [];
let isConnecting = false;

function modesOf({ meta }) {
  const can = (job) => meta.jobs.includes(job);
  const modes = [];
  if (can("generate")) {
    if (meta.has_chat_template) modes.push("Chat");
    modes.push(meta.is_encoder_decoder ? "Translate" : "Complete");
  }
  if (can("rerank")) modes.unshift("Rerank");
  else if (can("embed")) modes.push("Similarity");
  if (can("classify") || can("tag")) modes.push("Classify");
  return modes;
}

function showMode(model, mode) {
  store.write(`mode ${model.id}`, mode);
  for (const tab of byId("modes").children) tab.ariaPressed = String(tab.textContent === mode);
  for (const view of [writing, comparing]) {
    if (mode in view.MODES) view.show(model, mode);
    else view.hide();
  }
}

function showModel() {
  const model = models[byId("model").selectedIndex];
  const modes = modesOf(model);
  const tab = (mode) => button(mode, () => showMode(model, mode));
  byId("modes").replaceChildren(...modes.map(tab));
  const last = store.read(`mode ${model.id}`);
  showMode(model, modes.includes(last) ? last : modes[0]);
}

// A server that was restarted may have other models.
function showModels(listed) {
  const described = (all) => JSON.stringify(all.map(({ id, meta }) => [id, meta]));
  if (described(listed) === described(models)) return;
  const wanted = byId("model").value || store.read("model");
  models = listed;
  byId("model").hidden = false;
  byId("model").replaceChildren(...models.map(({ id }) => element("option", { value: id }, id)));
  byId("model").selectedIndex = Math.max(0, models.findIndex(({ id }) => id === wanted));
  showModel();
}

// Returns whether the server has let the page in. It waits for one that is down or loading.
async function connect() {
  isConnecting = true;
  for (let hasWaited = false; ; hasWaited = true) {
    const outcome = await call("v1/models").catch((error) => error);
    if (outcome.data || outcome.status === 401) {
      isConnecting = false;
      if (hasWaited) notify("");
      if (!outcome.data) return false;
      byId("unlock").hidden = true;
      showModels(outcome.data);
      return true;
    }
    notify(`${outcome.message.replace(/\.$/, "")}. Trying again…`);
    await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
  }
}

server.addEventListener("lost", () => isConnecting || connect());
server.addEventListener("locked", () => {
  byId("unlock").hidden = false;
  byId("key").focus();
});
byId("model").onchange = () => {
  store.write("model", byId("model").value);
  notify("");
  showModel();
};
byId("unlock").onsubmit = async (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  // No server has any other key, and the browser would refuse to send one.
  const isPossible = /^[ -~]+$/.test(key);
  if (isPossible) useKey(key);
  if (!isPossible || !(await connect())) return notify(WRONG_KEY, { isError: true });
  byId("key").value = "";
  notify("");
  showModel();
  if (!byId("writing").hidden) writing.askAgainIfLocked();
};
connect();
