// Keeps a served page up to date. plots.js has `draw`.
"use strict";

const parts = (root) => [...root.querySelectorAll("[data-part]")];
const sources = new Map(parts(document).map((part) => [part.id, part.outerHTML]));

// What the reader has done stays: a plot's zoom, an open list, a table's scroll.
function renew(old, fresh) {
  for (const plot of fresh.querySelectorAll(".plot")) {
    const drawn = document.getElementById(plot.id);
    if (!drawn) continue;
    drawn.dataset.figure = plot.dataset.figure;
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
