export const byId = (id) => document.getElementById(id);

// Strings become text nodes, so nothing that a model or a user writes is ever read as markup.
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export function button(text, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, text);
}

export function notify(text, { isError = false, action } = {}) {
  const notice = byId("notice");
  notice.replaceChildren(text, ...(action ? [action] : []));
  Object.assign(notice, { hidden: !text, className: isError ? "error" : "" });
}

export function copyButton(textOf) {
  return button("Copy", async ({ target }) => {
    target.textContent = (await copy(textOf())) ? "Copied" : "Not copied";
    setTimeout(() => (target.textContent = "Copy"), 1500);
  });
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // A page that comes from another machine over plain HTTP has only the older interface.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  return document.execCommand("copy");
}

// By a double-click's second click, another button may lie under the pointer.
document.addEventListener(
  "click",
  (event) => {
    if (event.detail > 1 && event.target.closest("button:not(.repeats)")) {
      event.preventDefault();
      event.stopPropagation();
    }
  },
  { capture: true },
);
