// Finds the server's models, and shows the view that suits the chosen one.

import { call, useKey } from "./api.js";
import * as comparing from "./comparing.js";
import { byId, element, notify } from "./dom.js";
import * as writing from "./writing.js";

const RETRY_MILLISECONDS = 1000;

let models = [];

function modesOf({ meta }) {
  const modes = [];
  if (meta.jobs.includes("generate")) {
    if (meta.is_encoder_decoder) modes.push("Translate");
    else modes.push(...(meta.has_chat_template ? ["Chat", "Complete"] : ["Complete"]));
  }
  if (meta.jobs.includes("rerank")) modes.push("Rerank");
  else if (meta.jobs.includes("embed")) modes.push("Similarity");
  return modes;
}

function showMode(model, mode) {
  notify("");
  for (const button of byId("modes").children) {
    button.ariaPressed = String(button.textContent === mode);
  }
  for (const view of [writing, comparing]) {
    view.hide();
    if (mode in view.MODES) view.show(model.id, mode);
  }
}

function showModel() {
  const model = models[byId("model").selectedIndex];
  const modes = modesOf(model);
  const button = (mode) => element("button", { onclick: () => showMode(model, mode) }, mode);
  byId("modes").replaceChildren(...modes.map(button));
  showMode(model, modes[0]);
}

async function connect() {
  try {
    models = (await call("v1/models")).data;
  } catch (error) {
    const isLocked = error.status === 401;
    byId("unlock").hidden = !isLocked;
    if (!isLocked) {
      notify(error.message);
      setTimeout(connect, RETRY_MILLISECONDS);
    } else if (byId("key").value) {
      notify("That key is wrong.", { isError: true });
    }
    return;
  }
  byId("unlock").hidden = true;
  byId("model").hidden = false;
  byId("model").replaceChildren(...models.map(({ id }) => element("option", {}, id)));
  showModel();
}

byId("model").onchange = showModel;
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  connect();
};
connect();
