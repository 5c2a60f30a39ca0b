export const byId = (id) => document.getElementById(id);

// Strings become text nodes, so no name is ever read as markup.
export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

export function button(attributes, onClick, ...children) {
  const node = element("button", { type: "button", ...attributes }, ...children);
  node.addEventListener("click", onClick);
  return node;
}

// Unchanged text is left alone, so that a screen reader does not repeat it.
export function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

export function setList(id, lines) {
  byId(id).replaceChildren(...lines.map((line) => element("li", {}, line)));
}
