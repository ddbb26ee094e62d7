// Keeps the count of what needs attention in the header and the tab's title, on every page.
// Its calls also keep the overview's history going while that page is not in view.

import { read } from "./api.js";
import { fill } from "./dom.js";
import { pause } from "./loading.js";

const EVERY_MS = 20_000;

const counter = document.querySelector("#attention");
let watching = new AbortController();
let shownAt = -Infinity;
let title = "KeelMQ";

export function showTitle(text = title) {
  title = text;
  document.title = counter.hidden ? title : `(${counter.textContent}) ${title}`;
}

function show(text, tone) {
  fill(counter, text);
  counter.hidden = !text;
  counter.className = tone;
  showTitle();
}

export function showAttention({ findings, attention }) {
  shownAt = performance.now();
  show(findings, attention[0]?.severity === "critical" ? "bad" : "warn");
}

export function stopWatching() {
  watching.abort();
  shownAt = -Infinity;
  show("", "");
}

export async function startWatching() {
  stopWatching();
  watching = new AbortController();
  const { signal } = watching;
  await pause(1000); // The overview, if it is open, may save this a call.
  while (!signal.aborted) {
    if (performance.now() - shownAt >= EVERY_MS / 2) {
      await read("overview", { history_s: 0 }, signal).then(showAttention, () => signal.aborted || show("?", "bad"));
    }
    await pause(EVERY_MS);
  }
}
