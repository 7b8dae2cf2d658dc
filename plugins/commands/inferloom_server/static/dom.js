export const byId = (id) => document.getElementById(id);

// Strings become text nodes, so nothing that a model or a user writes is ever read as markup.
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function notify(text, { isError = false } = {}) {
  const className = isError ? "error" : "";
  Object.assign(byId("notice"), { textContent: text, hidden: !text, className });
}
