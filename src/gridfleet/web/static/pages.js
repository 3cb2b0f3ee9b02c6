// Draws a page's plots and, where the page is served, keeps it up to date.
"use strict";

const AXIS = { gridcolor: "#edf0f4", linecolor: "#c9d1dd", tickcolor: "#c9d1dd", zeroline: false, automargin: true, title: { standoff: 8, font: { size: 12 } } };
const TEMPLATE = {
  layout: {
    font: { family: getComputedStyle(document.body).fontFamily, size: 11.5, color: "#5f6b7e" },
    margin: { l: 44, r: 14, t: 22, b: 26 },
    xaxis: { ...AXIS, showgrid: false, showline: true },
    yaxis: { ...AXIS, fixedrange: true, ticklabelstandoff: 6, separatethousands: true },
    showlegend: false,
    legend: { orientation: "h", traceorder: "normal", x: 0, y: -0.16, yanchor: "top", title: { font: { size: 12 } } },
    hoverlabel: { bgcolor: "#fff", bordercolor: "#c9d1dd", font: { color: "#18212f" }, align: "left", namelength: -1 },
  },
};
// The buttons are listed, since Plotly's own choice has one that uploads the plot.
const CONFIG = { responsive: true, displaylogo: false, showTips: false, modeBarButtons: [["resetScale2d", "toImage"]] };

async function draw() {
  for (const plot of document.querySelectorAll(".plot")) {
    if (plot.drawn === plot.dataset.figure) continue;
    plot.drawn = plot.dataset.figure;
    const { data, layout } = JSON.parse(plot.drawn);
    await Plotly.react(plot, data, { ...layout, template: TEMPLATE, uirevision: true }, CONFIG);
    await new Promise((resume) => setTimeout(resume)); // so that the page scrolls meanwhile
  }
}

const parts = (root) => [...root.querySelectorAll("[data-part]")];
const sources = new Map(parts(document).map((part) => [part.id, part.outerHTML]));

// What the reader has done stays: a plot's zoom, an open list, a table's scroll.
function renew(old, fresh) {
  for (const plot of fresh.querySelectorAll(".plot")) {
    const drawn = document.getElementById(plot.id);
    if (!drawn) continue;
    drawn.dataset.figure = plot.dataset.figure;
    drawn.style.height = plot.style.height;
    plot.replaceWith(drawn);
  }
  for (const list of fresh.querySelectorAll("details")) list.open = document.getElementById(list.id)?.open;
  const scrolled = [...old.querySelectorAll(".scrolls")].map((box) => [box.scrollLeft, box.scrollTop]);
  old.querySelectorAll(".plot").forEach((plot) => Plotly.purge(plot));
  old.replaceWith(fresh);
  fresh.querySelectorAll(".scrolls").forEach((box, n) => box.scrollTo(...(scrolled[n] ?? [0, 0])));
}

function update(page) {
  const ids = (root) => parts(root).map((part) => part.id).join();
  if (ids(page) !== ids(document)) return location.reload();
  for (const fresh of parts(page)) {
    if (sources.get(fresh.id) === fresh.outerHTML) continue;
    sources.set(fresh.id, fresh.outerHTML);
    renew(document.getElementById(fresh.id), document.adoptNode(fresh));
  }
  document.body.dataset.refresh = page.body.dataset.refresh;
}

async function follow() {
  await draw();
  while (document.body.dataset.refresh) {
    await new Promise((resume) => setTimeout(resume, 1000 * document.body.dataset.refresh));
    if (document.hidden || String(getSelection())) continue;
    const address = location.origin + location.pathname + location.search; // without any token
    const text = await fetch(address).then((reply) => reply.ok && reply.text(), () => false);
    document.getElementById("offline").hidden = Boolean(text);
    if (text) update(new DOMParser().parseFromString(text, "text/html"));
    await draw();
  }
}

follow();
