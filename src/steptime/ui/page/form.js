// Draws the fields that form.json declares.
import { addSuggestions } from "./combobox.js";
import { byId, element } from "./dom.js";

// By name: the declaration, and the parts of the page that show it.
const shown = new Map();

export function drawForm(tab, suggestions, onInput) {
  shown.clear();
  const draw = (field) => drawField(field, suggestions[field.name], onInput);
  byId("first-fields").replaceChildren(...tab.first.map(draw));
  byId("other-fields").replaceChildren(...tab.rest.map(draw));
  showDefaults({}, []);
  unfold(false);
}

function drawField(field, suggestions, onInput) {
  const id = `field-${field.name}`;
  const attributes = { id, "aria-describedby": `${id}-error ${id}-help` };
  const options = ["", ...field.choices].map((choice) => new Option(choice, choice));
  const control = field.choices.length
    ? element("select", attributes, ...options)
    : element("input", { ...attributes, spellcheck: false, autocapitalize: "off" });
  const error = element("p", { id: `${id}-error`, class: "error" });
  const box = element(
    "div",
    { class: suggestions ? "field wide" : "field" },
    // Messages and the command use the field's own name.
    element("label", { for: id }, field.label, element("code", { "aria-hidden": true }, field.name)),
    element("div", { class: "control" }, control, suggestions && addSuggestions(control, suggestions)),
    error,
    element("p", { id: `${id}-help`, class: "help" }, field.help),
  );
  control.addEventListener("input", () => {
    box.classList.toggle("is-set", control.value !== "");
    onInput(field.name, control.value);
  });
  shown.set(field.name, { field, box, control, error });
  return box;
}

export function fillForm(values) {
  for (const [name, { field, box, control }] of shown) {
    const value = values[name] ?? "";
    // A link can hold any text, and the field must show what its error is about.
    if (field.choices.length && ![...control.options].some((option) => option.value === value)) {
      control.add(new Option(value, value));
    }
    control.value = value;
    box.classList.toggle("is-set", value !== "");
  }
}

// Defaults depend on the engine, the model and the device, so each answer brings its own.
export function showDefaults(defaults, unused) {
  for (const [name, { field, box, control }] of shown) {
    const value = control.value === "" ? (defaults[name] ?? field.default) : "";
    const hint = field.choices.length ? (value ? `${value} (default)` : "default") : value;
    if (!field.choices.length) control.placeholder = hint;
    else if (control.options[0].text !== hint) control.options[0].text = hint;
    box.classList.toggle("is-unused", unused.includes(name));
  }
}

// Returns the label of the field at fault, if the form has it.
export function showFieldError(fault) {
  for (const [name, { box, control, error }] of shown) {
    const isAtFault = name === fault?.field;
    error.textContent = isAtFault ? fault.message : "";
    control.setAttribute("aria-invalid", isAtFault);
    box.classList.toggle("is-invalid", isAtFault);
  }
  return shown.get(fault?.field)?.field.label;
}

// Folded, the other fields still show where they are set or at fault.
function unfold(isOpen) {
  byId("fold").setAttribute("aria-expanded", isOpen);
  byId("fold").textContent = isOpen ? "Fewer settings" : `${byId("other-fields").children.length} more settings`;
  byId("other-fields").classList.toggle("is-open", isOpen);
  byId("find").hidden = !isOpen;
  byId("find").value = "";
  find("");
}

function find(text) {
  for (const box of byId("other-fields").children) {
    box.classList.toggle("is-filtered", !box.textContent.toLowerCase().includes(text.trim().toLowerCase()));
  }
}

byId("fold").addEventListener("click", () => unfold(byId("find").hidden));
byId("find").addEventListener("input", ({ target }) => find(target.value));
byId("form").addEventListener("submit", (event) => event.preventDefault());
