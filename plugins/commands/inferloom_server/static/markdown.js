// A model's Markdown as elements. They are built from the parser's tokens, never from HTML, and
// none of them has an address to load.

import { copyButton, element } from "./dom.js";
import markdownit from "./vendor/markdown-it.js";

const parser = markdownit({ html: false });
parser.validateLink = () => true; // an address is only ever shown

export function showMarkdown(container, text) {
  const blocks = [...built(parser.parse(text, {})).childNodes];
  // Blocks that are finished stay in place, so that they can be selected while an answer streams.
  blocks.forEach((block, index) => {
    const old = container.childNodes[index];
    if (!old) container.append(block);
    else if (!old.isEqualNode(block)) old.replaceWith(block);
  });
  while (container.childNodes.length > blocks.length) container.lastChild.remove();
}

export function codeBlock(text, title) {
  const heading = element("figcaption", {}, element("span", {}, title), copyButton(() => text));
  return element("figure", {}, heading, element("pre", {}, element("code", {}, text)));
}

function built(tokens) {
  const open = [document.createDocumentFragment()];
  for (const token of tokens.filter(({ hidden }) => !hidden)) {
    if (token.nesting > 0) open.push(open.at(-1).appendChild(opened(token)));
    else if (token.nesting < 0) closed(open.pop());
    else open.at(-1).append(leaf(token));
  }
  return open[0];
}

function opened(token) {
  if (token.tag === "a") return element("span", { className: "link", title: token.attrGet("href") });
  const made = element(token.tag, token.block ? { dir: "auto" } : {});
  if (token.tag === "ol") made.start = Number(token.attrGet("start") ?? 1);
  made.style.textAlign = token.attrGet("style")?.replace("text-align:", "") ?? "";
  return made;
}

function closed(made) {
  if (made.title && made.title !== made.textContent) made.append(` (${made.title})`);
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return built(token.children);
    case "fence":
    case "code_block":
      return codeBlock(token.content.replace(/\n$/, ""), token.info.trim());
    case "code_inline":
      return element("code", {}, token.content);
    case "image":
      return element("span", { className: "link" }, `${token.content} (${token.attrGet("src")})`);
    case "hr":
      return element("hr", {});
    case "softbreak":
    case "hardbreak":
      return element("br", {});
    default:
      return token.content;
  }
}
