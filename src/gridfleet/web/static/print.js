// Fits a page to paper, where nothing scrolls or unfolds. plots.js has `drawPlot`.
"use strict";

const PAGE_HEIGHT = 940; // of A4 and Letter, less the margins and a heading
const LEAST_ZOOM = 0.72;

const all = (selector) => [...document.querySelectorAll(selector)];
let folded = [];

// A table that is too wide is shrunk. If that would be too small to read, each row becomes a block of labelled cells.
function fitTable(table) {
  const zoom = (table.parentElement.clientWidth - 4) / table.offsetWidth;
  if (table.offsetWidth <= table.parentElement.clientWidth) return;
  if (zoom >= LEAST_ZOOM) {
    table.style.zoom = zoom;
    return;
  }
  const headings = [...(table.tHead?.rows[0].cells ?? [])].flatMap((cell) => Array(cell.colSpan).fill(cell.textContent));
  for (const cell of table.querySelectorAll("tbody :is(th, td)")) cell.dataset.heading = headings[cell.cellIndex] ?? "";
  table.classList.add("stacked");
}

function fitPlot(plot) {
  drawPlot(plot);
  const { width, height } = plot.layout;
  plot.style.zoom = Math.min(1, plot.parentElement.clientWidth / width, PAGE_HEIGHT / height);
}

// The class gives the page the paper's width at once. Rules for print media apply too late to measure by.
addEventListener("beforeprint", () => {
  if (document.documentElement.classList.contains("paper")) return;
  document.documentElement.classList.add("paper");
  folded = all("details:not([open])");
  for (const each of folded) each.open = true;
  all("table").forEach(fitTable);
  all(".plot").forEach(fitPlot);
});

addEventListener("afterprint", () => {
  document.documentElement.classList.remove("paper");
  for (const each of folded) each.open = false;
  for (const each of all("table, .plot")) {
    each.style.zoom = "";
    each.classList.remove("stacked");
  }
  draw();
});
