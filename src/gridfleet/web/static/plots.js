// Draws the figures of web/pages/plots.py, each fitted to the width that it has.
"use strict";

const FONT = getComputedStyle(document.body).fontFamily;
const AXIS = {
  gridcolor: "#edf0f4", linecolor: "#c9d1dd", tickcolor: "#c9d1dd", zeroline: false, automargin: true,
  title: { standoff: 8, font: { size: 12, color: "#18212f" } },
};
const TEMPLATE = {
  layout: {
    font: { family: FONT, size: 11.5, color: "#5f6b7e" },
    title: { x: 0, xanchor: "left", y: 1, yanchor: "top", pad: { l: 4, t: 18 }, font: { size: 12 } },
    margin: { l: 54, r: 16, b: 44 },
    xaxis: { ...AXIS, showgrid: false, showline: true },
    yaxis: { ...AXIS, fixedrange: true, ticklabelstandoff: 6, separatethousands: true },
    showlegend: false,
    legend: {
      orientation: "h", traceorder: "normal", xref: "container", x: 0, yref: "container", y: 0, yanchor: "bottom",
      maxheight: 2000, title: { side: "top", font: { size: 12 } },
    },
    hoverlabel: { bgcolor: "#fff", bordercolor: "#c9d1dd", font: { color: "#18212f" }, align: "left", namelength: -1 },
  },
};
// The buttons are listed, since Plotly's own choice has one that uploads the plot.
const CONFIG = { displaylogo: false, showTips: false, modeBarButtons: [["resetScale2d", "toImage"]] };
const LINE_HEIGHT = 15.6;
const LEGEND_OF_ONE_ROW = 29;
const TOOLBAR_WIDTH = 70;

const ruler = document.createElement("canvas").getContext("2d");

// Plotly wraps no text. This breaks after a space, or after punctuation within a key.
function wrap(text, width, font = "12px") {
  ruler.font = `${font} ${FONT}`;
  const lines = [];
  for (const word of text.match(/(&\w+;|.){1,30}?([ /_=,]|\.(?!\d)|$)|(&\w+;|.){1,30}/g) ?? []) {
    if (lines.length && ruler.measureText((lines.at(-1) + word).trimEnd()).width <= width) lines.push(lines.pop() + word);
    else lines.push(word);
  }
  return lines;
}

// The figure's height is for the plot and its axes. The heading and the legend add to it.
// The heading keeps within the `visible` width, which is less than `width` if the plot scrolls.
function fitted({ title = "", note, layout }, source, width, visible) {
  const heading = [
    ...wrap(title, visible - TOOLBAR_WIDTH, "bold 13px").map((line) => `<b style="font-size:13px;fill:#18212f">${line}</b>`),
    ...wrap([source, note].filter(Boolean).join(" · "), visible - 8),
  ];
  const top = Math.ceil(heading.length * LINE_HEIGHT) + 20 + (layout.margin?.t ?? 0);
  const height = layout.height ?? 220;
  for (const [axis, room] of [[layout.xaxis, width - 90], [layout.yaxis, height - 60]]) {
    if (axis?.title) axis.title.text = wrap(axis.title.text, room).join("<br>");
  }
  return {
    ...layout, width, height: top + height, margin: { ...layout.margin, t: top },
    title: { text: heading.join("<br>") }, template: TEMPLATE, uirevision: true,
  };
}

// The legend's height is known only once it is drawn, and Plotly fails if it finds too little room.
function roomForLegend({ data, layout }, width) {
  if (!layout.showlegend) return 0;
  const lines = data.flatMap((trace) => (trace.name ?? "").split("<br>"));
  const inOneRow = lines.reduce((sum, line) => sum + ruler.measureText(line).width + 45, 0) < width - 90;
  return LEGEND_OF_ONE_ROW + (inOneRow && !layout.legend ? 0 : 20 * lines.length);
}

// Nothing here waits, since a browser lays out a printout as soon as `beforeprint` returns.
function drawPlot(plot) {
  const figure = JSON.parse(plot.dataset.figure);
  const visible = plot.parentElement.clientWidth;
  const width = Math.max(visible, figure.min_width ?? 0);
  if (plot.drawn === visible + plot.dataset.figure) return;
  plot.drawn = visible + plot.dataset.figure;
  plot.toggleAttribute("data-scrolls", width > visible);
  for (const trace of figure.data) trace.name &&= wrap(trace.name, width - 60).join("<br>");
  const layout = fitted(figure, plot.dataset.source, width, visible);
  const config = { ...CONFIG, toImageButtonOptions: { filename: plot.id, scale: 2 } };
  const redraw = (legend) => Plotly.react(plot, figure.data, { ...layout, height: layout.height + legend }, config);
  const room = roomForLegend(figure, width);
  redraw(room);
  const needed = Number(plot.querySelector(".legend .bg")?.getAttribute("height") ?? 0);
  if (needed !== room) redraw(needed);
}

async function draw() {
  for (const plot of document.querySelectorAll(".plot")) {
    if (plot.isConnected) drawPlot(plot);
    await new Promise((resume) => setTimeout(resume)); // so that the page scrolls meanwhile
  }
}

addEventListener("resize", draw);
