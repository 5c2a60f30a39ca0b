// Draws the tables, and sorts and filters them.
const FIRST_ROWS = 12;
const MORE_ROWS = 200;

const shown = (cell) => (Array.isArray(cell) ? cell[1] : (cell ?? ""));
const collator = new Intl.Collator(undefined, { numeric: true });

// Empty cells come last in both directions.
function compareCells(a, b, direction) {
  if (a === null || b === null) return (a === null) - (b === null);
  return direction * (Array.isArray(a) ? a[0] - b[0] : collator.compare(a, b));
}

// A word matches anywhere in a row. field=value matches that field's whole value, so m=1 is not m=16.
function matches(word, record) {
  const [, name, wanted] = word.match(/^([^=]+)=(.*)$/) ?? [];
  if (name === undefined) return record.text.includes(word);
  const written = record.text.split(/[\s,;()[\]]+/).some((token) => (wanted ? token === word : token.startsWith(word)));
  const value = record.fields.get(name.replaceAll("-", "_"))?.toLowerCase();
  if (value === undefined || written) return written;
  return !wanted || value === wanted || Number(value) === Number(wanted);
}

function showTable(card, { columns, rows, note, shared, fields, values }) {
  const filter = card.querySelector("input");
  const more = card.querySelector(".more button");
  const numeric = columns.map((_, index) => rows.some((row) => Array.isArray(row[index])));
  const subject = [shared.model, shared.device, shared.host];
  const records = rows.map((cells, row) => ({
    cells,
    text: [...cells.map(shown), ...subject].join(" ").toLowerCase(),
    fields: new Map([
      ["status", "ok"],
      ...columns.map((column, index) => [column, cells[index] && shown(cells[index])]),
      ...Object.entries(shared).filter(([field]) => !fields.includes(field)),
      ...fields.map((field, index) => [field, values[row][index]]),
    ].filter(([, value]) => value !== null)),
  }));
  let limit = FIRST_ROWS;

  function draw() {
    const words = filter.value.toLowerCase().replace(/\s*=\s*/g, "=").split(/\s+/);
    const matching = records.filter((record) => words.every((word) => matches(word, record)));
    const body = card.querySelector("tbody");
    body.replaceChildren();
    for (const { cells } of matching.slice(0, limit)) {
      const line = body.insertRow();
      cells.forEach((cell, index) => {
        const className = numeric[index] ? "number" : columns[index] === "status" ? "status" : "";
        Object.assign(line.insertCell(), { textContent: shown(cell), className }).dataset.column = columns[index];
      });
    }
    const count = `${Math.min(limit, matching.length).toLocaleString("en")} of ${matching.length.toLocaleString("en")}.`;
    card.querySelector(".more span").textContent = `${count} ${note}`;
    more.hidden = limit >= matching.length;
  }

  // Amounts of different metrics cannot be compared, so each metric's rows sort apart.
  function sortBy(index, direction) {
    const metric = ["measured", "predicted", "90% interval"].includes(columns[index]) ? columns.indexOf("metric") : -1;
    records.sort(
      ({ cells: a }, { cells: b }) =>
        (metric >= 0 && compareCells(a[metric], b[metric], 1)) || compareCells(a[index], b[index], direction),
    );
  }

  const headings = card.querySelector("thead tr");
  columns.forEach((column, index) => {
    const heading = headings.appendChild(document.createElement("th"));
    const button = heading.appendChild(document.createElement("button"));
    heading.className = numeric[index] ? "number" : "";
    button.textContent = column;
    button.addEventListener("click", () => {
      const direction = heading.ariaSort === "ascending" ? -1 : 1;
      for (const other of headings.children) other.removeAttribute("aria-sort");
      heading.ariaSort = direction > 0 ? "ascending" : "descending";
      sortBy(index, direction);
      draw();
    });
  });
  filter.addEventListener("input", draw);
  more.addEventListener("click", () => {
    limit += MORE_ROWS;
    draw();
  });
  draw();
}
