// A text field with a list of suggestions. A <datalist> would hide all but the current value until it is deleted.
import { element } from "./dom.js";

// Returns the list, to be placed after the input.
export function addSuggestions(input, suggestions) {
  const list = element("ul", { id: `${input.id}-list`, role: "listbox", tabindex: -1, "aria-label": "Suggestions" });
  let active = null;
  input.setAttribute("role", "combobox");
  input.setAttribute("aria-autocomplete", "list");
  input.setAttribute("aria-controls", list.id);

  function show(isOpen) {
    list.hidden = !isOpen;
    input.setAttribute("aria-expanded", isOpen);
    activate(null);
  }

  function open(filter) {
    const words = filter.toLowerCase().split(/[\s-]+/);
    const matches = ({ value, detail }) => words.every((word) => `${value} ${detail}`.toLowerCase().includes(word));
    const options = suggestions.filter(matches).map(({ value, detail }, place) => {
      const attributes = { id: `${list.id}-${place}`, role: "option", "data-value": value };
      return element("li", attributes, value, element("small", {}, detail));
    });
    list.replaceChildren(...options);
    show(options.length > 0);
    activate(options.find((option) => option.dataset.value === input.value));
  }

  function activate(option) {
    active?.removeAttribute("aria-selected");
    input.removeAttribute("aria-activedescendant");
    active = option;
    if (!option) return;
    option.setAttribute("aria-selected", true);
    input.setAttribute("aria-activedescendant", option.id);
    option.scrollIntoView({ block: "nearest" });
  }

  function choose(option) {
    input.value = option.dataset.value;
    input.dispatchEvent(new Event("input"));
    show(false);
  }

  input.addEventListener("input", () => open(input.value));
  input.addEventListener("blur", () => show(false));
  input.addEventListener("focus", () => input.select());
  input.addEventListener("click", () => list.hidden && open(""));
  input.addEventListener("keydown", (event) => {
    if (event.key === "Escape") show(false);
    else if (event.key === "Enter" && !list.hidden) choose(active ?? list.firstChild);
    else if (event.key !== "ArrowDown" && event.key !== "ArrowUp") return;
    else if (list.hidden) open("");
    else if (event.key === "ArrowDown") activate(active?.nextSibling ?? list.firstChild);
    else activate(active?.previousSibling ?? list.lastChild);
    event.preventDefault();
  });
  // The input keeps the focus, or the list would close before the click lands.
  list.addEventListener("mousedown", (event) => event.preventDefault());
  list.addEventListener("click", ({ target }) => target.closest("li") && choose(target.closest("li")));
  show(false);
  return list;
}
