// Draws the figures. Legends, menus and captions are HTML, which wraps on a narrow screen as a chart's text cannot.
const dark = matchMedia("(prefers-color-scheme: dark)");
const TAP_REACH_PX = 28;
const TEXT_PX = 11.5;
const LINE_PX = 14;

function chartTheme() {
  const style = getComputedStyle(document.documentElement);
  const [text, soft, line, grid] = ["--text", "--soft", "--line", "--grid"].map((name) => style.getPropertyValue(name));
  return {
    font: style.fontFamily,
    background: null,
    padding: 2,
    view: { stroke: null },
    text: { color: text, fontSize: TEXT_PX, lineHeight: LINE_PX },
    axis: {
      domain: false, ticks: false, gridColor: grid, labelColor: soft, labelFontSize: 11, labelPadding: 6,
      labelOverlap: "greedy", labelSeparation: 6,
      titleColor: soft, titleFontSize: TEXT_PX, titleFontWeight: 500, titlePadding: 7,
    },
    axisX: { domain: true, domainColor: line },
  };
}

// Breaks between words, and inside a word only if it is wider than a whole line.
function wrapped(text, width, textWidth) {
  const lines = [""];
  for (const word of text.split(/(?= )/)) {
    for (const piece of textWidth(word) > width ? word : [word]) {
      if (lines.at(-1) && textWidth(lines.at(-1) + piece) > width) lines.push(piece.trimStart());
      else lines[lines.length - 1] += piece;
    }
  }
  return lines;
}

// Wraps the names above stacked bars, and spaces the bars to suit the longest.
function fitBarNames(spec, width) {
  const canvas = document.createElement("canvas").getContext("2d");
  canvas.font = `${TEXT_PX}px ${getComputedStyle(document.documentElement).fontFamily}`;
  const textWidth = (text) => canvas.measureText(text).width;
  const rows = spec.layer.find((layer) => layer.name === "names").data.values;
  const offsets = [];
  let offset = 0;
  for (const row of rows) {
    row.lines = wrapped(row.name, width - 20, textWidth);
    // The total shares the last line if there is room. It is bold, and so wider than it measures here.
    if (textWidth(row.lines.at(-1)) + 1.2 * textWidth(row.total) > width - 28) row.lines.push("");
    offset += LINE_PX * row.lines.length + 12;
    offsets.push(offset);
    offset += 18;
  }
  spec.height = offset;
  spec.encoding.y.scale = { domain: [-1, ...rows.map(({ row }) => row)], range: [0, ...offsets], nice: false, padding: 0 };
}

function showLegend(list, entries) {
  list.replaceChildren();
  for (const [name, colour] of entries) {
    const entry = list.appendChild(document.createElement("li"));
    entry.textContent = name;
    entry.style.setProperty("--swatch", colour);
  }
}

const tooltipBox = () => document.getElementById("vg-tooltip-element");
const hideTooltip = () => tooltipBox()?.classList.remove("visible");

// A finger cannot hover, and seldom lands on a small mark, so a tap opens the tooltip of the nearest.
function showNearestTooltip(chart, view, event) {
  let nearest;
  let least = TAP_REACH_PX;
  for (const mark of chart.querySelectorAll(".role-mark > *")) {
    if (!mark.__data__?.tooltip) continue;
    const { left, right, top, bottom } = mark.getBoundingClientRect();
    const across = Math.max(left - event.clientX, event.clientX - right, 0);
    const distance = Math.hypot(across, Math.max(top - event.clientY, event.clientY - bottom, 0));
    if (distance <= least) [nearest, least] = [mark.__data__, distance];
  }
  if (!nearest) return;
  view.tooltip()(null, event, nearest, nearest.tooltip);
  const box = tooltipBox();
  // Measured at the left edge, where nothing squeezes it.
  box.style.left = "0";
  const { width, height } = box.getBoundingClientRect();
  const room = document.documentElement.clientWidth;
  const above = event.clientY - height - 20;
  box.style.left = `${Math.max(8, Math.min(event.clientX - width / 2, room - width - 8))}px`;
  box.style.top = `${above < 8 ? event.clientY + 20 : above}px`;
}

async function showFigure(card, views) {
  const menu = card.querySelector("select");
  const chart = card.querySelector(".chart");
  let drawn;
  let drawnWidth;
  async function draw() {
    const choice = menu?.selectedIndex ?? 0;
    const view = views[choice];
    card.querySelector(".choice span").textContent = view.label;
    card.querySelector("figcaption").textContent = view.caption;
    showLegend(card.querySelector(".legend"), view.legend);
    const spec = structuredClone(view.spec);
    drawnWidth = chart.clientWidth;
    if (spec.layer.some((layer) => layer.name === "names")) fitBarNames(spec, drawnWidth);
    drawn?.finalize();
    drawn = await vegaEmbed(chart, spec, {
      mode: "vega-lite", renderer: "svg", actions: false, config: chartTheme(),
      tooltip: { theme: dark.matches ? "dark" : "light" },
    });
    card.dataset.drawn = choice;
  }
  // One drawing at a time, so that the last choice is the one that stays.
  let queue = Promise.resolve();
  const redraw = () => (queue = queue.then(draw).catch(reportError));
  menu?.addEventListener("change", redraw);
  dark.addEventListener("change", redraw);
  addEventListener("resize", () => chart.clientWidth !== drawnWidth && redraw());
  chart.addEventListener("click", (event) => drawn && showNearestTooltip(chart, drawn.view, event));
  await redraw();
}

addEventListener("pointerdown", hideTooltip);
addEventListener("scroll", hideTooltip, { passive: true });
