// Keeps the URL, the form and the answer in step. The URL holds the case, as in #train?model=gpt2&device=l4
import { drawAnswer, drawChart, drawRemedies, drawVerdict } from "./answer.js";
import { ask, start, whereItRuns } from "./backend.js";
import { acceptConfigs } from "./config.js";
import { button, byId, element, setList, setText } from "./dom.js";
import { drawForm, fillForm, showDefaults, showFieldError } from "./form.js";

const SLOW_MS = 300;

let form, slowTimer, linkTimer;
// Replaced at each change and never edited, so a reply is current exactly if it was asked for this object.
let current = { kind: null, fields: {} };
// The last case whose figures were shown.
let answered = null;
// What each tab last held.
const remembered = new Map();

// The body's state is starting, asking, completing, done or error. The style sheet fades what is not current.
function setState(state) {
  document.body.dataset.state = state;
  byId("answer").classList.toggle("is-behind", state === "asking");
  if (state === "asking") {
    // A delayed CSS transition would have every card painted again at each keystroke.
    slowTimer ??= setTimeout(() => byId("answer").classList.add("is-slow"), SLOW_MS);
    return;
  }
  if (state !== "completing") {
    clearTimeout(slowTimer);
    slowTimer = null;
    byId("answer").classList.remove("is-slow");
  }
  const isStale = state === "error" || state === "starting";
  document.body.classList.toggle("is-stale", isStale);
  for (const section of document.querySelectorAll(".numbers")) section.inert = isStale;
}

function showError(error) {
  const label = showFieldError(error);
  drawVerdict({ tone: "none", headline: label ? `Check “${label}”` : "No answer", detail: error.message });
  setState("error");
}

function showProgress(message, share) {
  drawVerdict({ tone: "none", headline: "Loading", detail: message }, "", message);
  byId("progress").hidden = false;
  if (share === undefined) byId("progress").removeAttribute("value");
  else byId("progress").value = share;
  setState("starting");
}

// Runs `task` for one case at a time. Changes made meanwhile are taken together, as the latest case.
function oneAtATime(latest, task) {
  let isBusy = false;
  return async () => {
    if (isBusy) return;
    isBusy = true;
    for (let asked; asked !== latest(); ) await task((asked = latest()));
    isBusy = false;
  };
}

const refreshAnswer = oneAtATime(() => current, showAnswer);
const refreshExtras = oneAtATime(() => answered, showExtras);

async function showAnswer(asked) {
  const reply = await ask({ ask: "answer", ...asked });
  byId("progress").hidden = true;
  if (asked !== current) return;
  if (reply.error) return showError(reply.error);
  showFieldError(null);
  showDefaults(reply.defaults, reply.unused);
  drawAnswer(reply);
  byId("forget-config").hidden = !asked.fields.unmodelled;
  document.body.classList.add("has-answer");
  for (const id of ["remedies", "chart", "assumptions"]) byId(id).classList.add("is-behind");
  setState("completing");
  answered = asked;
  refreshExtras();
}

// These can take long, so they follow the figures.
async function showExtras(asked) {
  for (const step of [showRemedies, showChart, showAssumptions]) {
    if (asked === current) await step(asked);
  }
  if (asked !== current) return;
  setState("done");
  saveLink();
}

async function showRemedies(asked) {
  if (byId("remedies").hidden) return byId("remedies").replaceChildren();
  const reply = await ask({ ask: "remedies", ...asked });
  if (asked !== current) return;
  drawRemedies(reply.error ? { title: `No remedies: ${reply.error.message}`, remedies: [] } : reply, apply);
  byId("remedies").classList.remove("is-behind");
}

async function showChart(asked) {
  let chart = { bars: [], next: 0 };
  while (chart.next !== null) {
    const part = await ask({ ask: "chart", ...asked, start: chart.next });
    if (asked !== current) return;
    if (part.error) chart = { measure: "", note: `No chart: ${part.error.message}`, bars: [], next: null };
    else chart = { ...part, bars: [...chart.bars, ...part.bars] };
  }
  drawChart(chart, apply);
  byId("chart").classList.remove("is-behind");
}

async function showAssumptions(asked) {
  if (!byId("assumed").open) return;
  const reply = await ask({ ask: "assumptions", ...asked });
  if (asked !== current) return;
  setList("assumptions", reply.assumptions ?? [reply.error.message]);
  byId("assumptions").classList.remove("is-behind");
}

function setCase(kind, fields) {
  current = { kind, fields: Object.fromEntries(Object.entries(fields).filter(([, text]) => text !== "")) };
  remembered.set(kind, current.fields);
  if (document.body.dataset.state !== "starting") setState("asking");
  refreshAnswer();
}

const link = () => `#${current.kind}?${new URLSearchParams(current.fields)}`;

// Browsers do this slowly and limit how often, so it waits for the answer or for a pause in typing.
function saveLink() {
  clearTimeout(linkTimer);
  if (location.hash !== link()) history.replaceState(null, "", link());
}

function onInput(name, text) {
  setCase(current.kind, { ...current.fields, [name]: text });
  clearTimeout(linkTimer);
  linkTimer = setTimeout(saveLink, SLOW_MS);
}

function show(kind, fields) {
  if (kind !== current.kind) {
    drawForm(form.tabs[kind], form.suggestions, onInput);
    for (const tab of byId("tabs").children) tab.setAttribute("aria-current", tab.dataset.kind === kind);
  }
  setList("config-notes", []);
  setCase(kind, fields);
  fillForm(current.fields);
}

// Unlike typing, these steps can be undone with the browser's Back button.
function go(kind, fields) {
  saveLink();
  show(kind, fields);
  history.pushState(null, "", link());
}

function apply(changes) {
  go(current.kind, { ...current.fields, ...changes });
}

function showLink() {
  const [, named, query] = location.hash.match(/^#?([^?]*)(\?.*)?$/s);
  const kind = Object.hasOwn(form.tabs, named) ? named : Object.keys(form.tabs)[0];
  show(kind, query ? Object.fromEntries(new URLSearchParams(query)) : form.tabs[kind].example);
}

async function readConfig(file) {
  const reply = await ask({ ask: "file", ...current, ...file });
  if (reply.error) return reply.error.message;
  go(reply.kind, reply.fields);
  setList("config-notes", reply.notes);
  showTheAnswer();
}

function showTheAnswer() {
  byId("answer").focus({ preventScroll: true });
  byId("verdict").scrollIntoView({ block: "center" });
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    setText("copied", "Copied.");
  } catch {
    setText("copied", "The browser would not copy it; select the text instead.");
  }
}

function saveModel({ target }) {
  const href = URL.createObjectURL(new Blob([current.fields.model]));
  element("a", { href, download: target.dataset.name }).click();
}

function addControls() {
  for (const [kind, tab] of Object.entries(form.tabs)) {
    byId("tabs").append(button({ "data-kind": kind }, () => go(kind, remembered.get(kind) ?? tab.example), tab.title));
  }
  const onClick = (id, action) => byId(id).addEventListener("click", action);
  onClick("reset", () => go(current.kind, form.tabs[current.kind].example));
  onClick("copy-command", () => copy(byId("command").textContent));
  onClick("copy-link", () => copy(new URL(link(), location).href));
  onClick("forget-config", () => {
    showTheAnswer();
    apply({ unmodelled: "" });
  });
  onClick("save-model", saveModel);
  onClick("skip", showTheAnswer);
  onClick("glance", showTheAnswer);
  byId("assumed").addEventListener("toggle", () => answered === current && showAssumptions(current));
  acceptConfigs(form, readConfig);
  addEventListener("popstate", showLink);
  // On a phone the answer is below the form, so a bar repeats the verdict until it comes into view.
  const toggleGlance = ([entry]) => (byId("glance").hidden = entry.isIntersecting);
  new IntersectionObserver(toggleGlance, { rootMargin: "0px 0px -140px" }).observe(byId("answer"));
  setText("footer", `steptime ${form.version}. These are predictions, not measurements. ${whereItRuns}`);
}

showProgress("Starting steptime.");
try {
  form = await (await fetch("form.json")).json();
} catch (error) {
  byId("progress").hidden = true;
  showError({ message: `The page's form.json could not be loaded (${error.message}). Reload the page to try again.` });
  throw error;
}
start(showProgress);
addControls();
showLink();
