// Fills the page from its data. Here and in the other scripts, users' text is only ever set as textContent.
(async () => {
  const data = JSON.parse(document.getElementById("data").textContent);
  // Tables first: they may bring a scroll bar, and so change the width that the charts have.
  document.querySelectorAll(".cases").forEach((card, index) => showTable(card, data.tables[index]));
  for (const [index, card] of document.querySelectorAll("figure").entries()) {
    // The pause lets the browser paint each chart as it is ready.
    await new Promise((resolve) => setTimeout(resolve));
    await showFigure(card, data.figures[index]);
  }
  document.body.dataset.ready = "true";
})();
