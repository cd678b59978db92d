// Polls the serving peer, keeps the history, and redraws.

import { drawCharts } from "./charts.js";
import { drawGraph } from "./graph.js";
import { drawEvents, drawPeers, drawTiles } from "./panels.js";
import { byId, clock, inOrder } from "./text.js";

const COLOURS = 10;
const MOST_SAMPLES = 1200; // past this, fetch the peer's thinned history afresh
const MOST_EVENTS = 300;
const PATIENCE_MS = 8000;
const RETRY_MS = 1000;

const page = {
  view: null,
  began: null,
  samples: [],
  events: [],
  span: Infinity,
  hovered: null,
  pinned: null,
  colours: new Map(),
  get focus() {
    return (
      [this.hovered, this.pinned].find((name) => this.view.peers.some((peer) => peer.name === name)) ?? null
    );
  },
  // With more peers than colours, all share one and the peer in focus stands out.
  get crowded() {
    return this.view.peers.length > COLOURS;
  },
  colour(name) {
    if (this.crowded) return name === this.focus ? "c1" : "c0";
    return this.colours.has(name) ? `c${this.colours.get(name)}` : "past";
  },
};

function assignColours() {
  const names = page.view.peers.map((peer) => peer.name);
  for (const name of page.colours.keys()) if (!names.includes(name)) page.colours.delete(name);
  for (const name of names) {
    const taken = new Set(page.colours.values());
    const free = [...Array(COLOURS).keys()].find((colour) => !taken.has(colour));
    if (!page.colours.has(name) && free !== undefined) page.colours.set(name, free);
  }
}

function draw() {
  if (!page.view) return;
  document.title = `${page.view.run} · peer`;
  byId("run").textContent = page.view.run;
  byId("viewer").textContent = `as ${page.view.name} sees it`;
  for (const part of [drawTiles, drawPeers, drawEvents, drawGraph, drawCharts]) part(page);
}

async function fetchState(since) {
  const reply = await fetch(`state?since=${since}`, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!reply.ok) throw new Error(`status ${reply.status}`);
  return reply.json();
}

// Returns the milliseconds until the peer takes its next sample.
async function update() {
  let since = page.samples.length > MOST_SAMPLES ? 0 : (page.view?.time ?? 0);
  let state = await fetchState(since);
  if (since && state.began !== page.began) state = await fetchState((since = 0)); // it was restarted
  if (!state.view.peers) return RETRY_MS;
  page.samples = [...(since ? page.samples : []), ...state.samples];
  page.events = [...(since ? page.events : []), ...state.events].slice(-MOST_EVENTS);
  page.began = state.began;
  page.view = state.view;
  for (const peer of page.view.peers) peer.metrics = new Map(Object.entries(peer.metrics));
  page.view.peers.sort((a, b) => inOrder(a.name, b.name));
  assignColours();
  return 1000 * state.next_in + 60;
}

function showOffline(offline) {
  document.body.classList.toggle("offline", offline);
  byId("offline").hidden = !offline;
  const words = page.view
    ? `${page.view.name} stopped answering after ${clock(page.view.time)}. ` +
      "The run may have ended, or may go on without it: any other peer's dashboard will tell."
    : "This peer does not answer.";
  if (offline && byId("offline").textContent !== words) byId("offline").textContent = words;
}

async function poll() {
  const wait = document.hidden && page.view ? RETRY_MS : await update().catch(() => null);
  setTimeout(poll, wait ?? RETRY_MS);
  if (document.hidden) return;
  showOffline(wait === null);
  if (wait !== null) draw();
}

const peerAt = (event) => event.target.closest("[data-peer]")?.dataset.peer ?? null;

document.addEventListener("pointermove", (event) => {
  if (event.pointerType !== "mouse" || peerAt(event) === page.hovered) return;
  page.hovered = peerAt(event);
  draw();
});

// Not "click": a redraw between the press and the release would swallow it.
document.addEventListener("pointerup", (event) => {
  if (peerAt(event) === null && !event.target.closest("#graph")) return;
  page.pinned = peerAt(event) === page.pinned ? null : peerAt(event);
  draw();
});

for (const button of byId("span").children) {
  button.addEventListener("click", () => {
    page.span = Number(button.dataset.seconds);
    for (const other of byId("span").children) other.setAttribute("aria-pressed", other === button);
    draw();
  });
}

addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
byId("charts").addEventListener("change", draw);
poll();
