// Keeps a served page up to date. plots.js has `draw`.
"use strict";

const parts = (root) => [...root.querySelectorAll("[data-part]")];
const sources = new Map(parts(document).map((part) => [part.id, part.outerHTML]));

const FOCUSABLE = "a, summary, button, input, .scrolls";

// Gives a function that puts the focus on the same control within the part's replacement.
function rememberFocus(old) {
  const focused = document.activeElement;
  if (!old.contains(focused)) return () => {};
  const alike = (root) => [...root.querySelectorAll(FOCUSABLE)].filter(
    (each) => each.tagName === focused.tagName && each.getAttribute("href") === focused.getAttribute("href"),
  );
  const place = alike(old).indexOf(focused);
  return (fresh) => {
    const target = alike(fresh)[place] ?? Object.assign(fresh, { tabIndex: -1 });
    target.focus({ preventScroll: true });
  };
}

// What the reader has done stays: a plot's zoom, an open list, a table's scroll, the focus.
function renew(old, fresh) {
  const restoreFocus = rememberFocus(old);
  document.adoptNode(fresh);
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
  restoreFocus(fresh);
}

const hasSelection = (part) => !getSelection().isCollapsed && getSelection().containsNode(part, true);

// Replacing a part would drop a selection in it, so such a part waits, unless this is the last
// page that the server gives. Returns whether all is up to date.
function update(page) {
  const ids = (root) => parts(root).map((part) => part.id).join();
  const sameParts = ids(page) === ids(document);
  const changed = sameParts
    ? parts(page).filter((fresh) => sources.get(fresh.id) !== fresh.outerHTML)
    : [...page.querySelectorAll("nav, #clock, main")];
  let complete = true;
  for (const fresh of changed) {
    const old = fresh.id ? document.getElementById(fresh.id) : document.querySelector(fresh.tagName);
    if (!old) return location.reload(); // the file now holds something else, such as a sweep
    if (hasSelection(old) && page.body.dataset.refresh) {
      complete = false;
      continue;
    }
    for (const part of [fresh, ...parts(fresh)]) sources.set(part.id, part.outerHTML);
    renew(old, fresh);
  }
  document.body.dataset.refresh = page.body.dataset.refresh;
  return complete;
}

// What the header says in place of its clock. All but the first also have a banner with that id.
const STALE = { selected: "paused where text is selected", offline: "not updated", refused: "not updated", failed: "not updated" };

function showStanding(standing) {
  for (const banner of document.querySelectorAll(".banner")) banner.hidden = banner.id !== standing;
  const label = document.getElementById("stale");
  label.textContent = STALE[standing] ?? "";
  label.hidden = !STALE[standing];
  const cutOff = !label.hidden && standing !== "selected";
  document.body.classList.toggle("stale", !label.hidden);
  document.body.classList.toggle("cut-off", cutOff && Boolean(document.querySelector("#clock.live")));
}

const ADDRESS = location.origin + location.pathname + location.search; // without any token
const PAGE = Math.random().toString(36).slice(2);

// Tells the server that this page is open, so that `up` waits for it when the run ends.
const announce = (leaving) => fetch(new URL(`following?page=${PAGE}&leaving=${leaving}`, ADDRESS), { keepalive: leaving });
const leave = () => announce(true).catch(() => {});

// Returns how the page stands. A hidden page asks for nothing but the run's end.
async function refresh(wanted) {
  let reply, text;
  try {
    reply = await announce(false);
    if (reply.ok) {
      const { closing } = await reply.json();
      if (!closing && !wanted) return "current";
      reply = await fetch(ADDRESS);
      text = await reply.text();
    }
  } catch {
    return "offline";
  }
  if (!reply.ok) return { 401: "refused", 403: "refused", 502: "offline" }[reply.status] ?? "failed";
  if (!update(new DOMParser().parseFromString(text, "text/html"))) return "selected";
  return document.body.dataset.refresh ? "current" : "ended";
}

async function follow() {
  draw();
  if (!document.body.dataset.refresh) return "last" in document.body.dataset && showStanding("ended");
  addEventListener("pagehide", leave);
  let standing = await refresh(false);
  // After a refusal, each further call would make the browser ask for the token.
  while (standing !== "ended" && standing !== "refused") {
    await new Promise((resume) => setTimeout(resume, 1000 * document.body.dataset.refresh));
    standing = await refresh(!document.hidden || standing !== "current");
    showStanding(standing);
    draw();
  }
  showStanding(standing);
  if (standing === "ended") leave();
}

follow();
