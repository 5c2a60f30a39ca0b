// Draws replies. Python has computed and worded all of it.
import { button, byId, element, setList, setText } from "./dom.js";

const percent = (share) => `${100 * share}%`;

// `glance` goes beside the headline in the bar that a phone shows while the answer is out of view.
export function drawVerdict({ tone, headline, detail, remarks = "" }, name = "", glance = "") {
  byId("verdict").dataset.tone = byId("glance").dataset.tone = tone;
  setText("case-name", name);
  setText("headline", headline);
  setText("detail", detail);
  setText("remarks", remarks);
  byId("glance").replaceChildren(element("b", {}, headline), glance);
}

export function drawAnswer(answer) {
  const [first] = answer.figures;
  drawVerdict(answer.verdict, answer.name, answer.fits && first ? `${first.label}: ${first.value}` : "");
  byId("remedies").hidden = answer.fits !== false;
  byId("cautions").hidden = answer.warnings.length === 0;
  setList("warnings", answer.warnings);
  byId("time").classList.toggle("is-hypothetical", answer.fits === false);
  setText("figures-title", answer.figures_title);
  byId("figures").replaceChildren(...answer.figures.map(figure));
  byId("minor-figures").replaceChildren(...answer.minor_figures.map(figure));
  setText("evidence", answer.evidence);
  setText("figures-note", answer.figures_note);
  drawMemory(answer.memory);
  // A line breaks before the model or a flag, not at their hyphens.
  const flags = answer.command.split(/(?<=^steptime predict \w+) | (?=--)/).flatMap((flag) => [" ", element("span", {}, flag)]);
  byId("command").replaceChildren(...flags.slice(1));
  byId("save-model").hidden = !answer.model_file;
  byId("save-model").dataset.name = answer.model_file;
  setText("save-model", `Save ${answer.model_file} for it`);
  setText("copied", "");
}

function figure({ metric, label, value, interval }) {
  const numbers = element("dd", {}, element("b", {}, value), element("small", {}, interval));
  return element("div", { "data-metric": metric }, element("dt", {}, label), numbers);
}

export function drawRemedies({ title, remedies }, apply) {
  const buttons = remedies.map(({ changes, label, outcome }) => {
    const onClick = () => {
      // The button is about to go, and the keyboard's place with it.
      byId("answer").focus({ preventScroll: true });
      apply(changes);
    };
    return button({}, onClick, element("b", {}, label), element("small", {}, outcome));
  });
  byId("remedies").replaceChildren(element("h3", {}, title), ...buttons);
}

function drawMemory({ title, total, capacity, parts }) {
  setText("memory-title", title);
  setText("memory-total", total);
  const segments = parts.map(({ label, size, share }) => {
    const segment = element("span", { title: `${label}: ${size}` });
    segment.style.width = percent(share);
    return segment;
  });
  const limit = element("div", { class: "limit" }, element("span", {}, capacity.label));
  limit.classList.toggle("is-early", capacity.share < 0.5);
  limit.style.left = percent(capacity.share);
  byId("memory-bar").replaceChildren(element("div", { class: "parts" }, ...segments), limit);
  const entries = parts.map(({ label, size }) => element("div", {}, element("dt", {}, label), element("dd", {}, size)));
  byId("memory-parts").replaceChildren(...entries);
}

export function drawChart({ measure, cost_measure, note, bars, lower_is_better }, apply) {
  const running = bars.filter((bar) => !bar.problem);
  running.sort((a, b) => (lower_is_better ? a.value - b.value : b.value - a.value));
  const longest = Math.max(...running.map((bar) => bar.high));
  const focused = document.activeElement.dataset.device;
  const rows = [...running, ...bars.filter((bar) => bar.problem)].map((bar) => chartRow(bar, longest, apply));
  const hasCosts = bars.some((bar) => bar.cost);
  setText("chart-measure", hasCosts ? `${measure}, and ${cost_measure}` : measure);
  setText("chart-note", note);
  byId("bars").replaceChildren(...rows);
  byId("bars").classList.toggle("has-costs", hasCosts);
  if (focused) (rows.find((row) => row.dataset.device === focused) ?? rows[0])?.focus({ preventScroll: true });
}

function chartRow(bar, longest, apply) {
  const track = element("span", { class: "track" }, bar.problem);
  if (!bar.problem) {
    const [fill, range] = [element("span", { class: "fill" }), element("span", { class: "range" })];
    fill.style.width = percent(bar.value / longest);
    range.style.left = percent(bar.low / longest);
    range.style.width = percent((bar.high - bar.low) / longest);
    track.append(fill, range);
  }
  const doubt = bar.doubt && element("small", { class: "doubt" }, ` ${bar.doubt}`);
  return button(
    { "data-device": bar.device, "aria-current": bar.is_chosen, title: bar.detail ?? "" },
    () => apply(bar.changes),
    element("span", { class: "device" }, bar.device, " ", element("small", {}, bar.memory), doubt),
    track,
    element("b", {}, bar.text),
    element("span", { class: "cost" }, bar.cost, " ", element("small", {}, bar.price)),
  );
}
