// Regions of a page that are filled from the server, once or over and over.

import { fill, patch } from "./dom.js";
import { empty, failure, notice, stack } from "./parts.js";

const REFRESH_MS = 2000;
const SLOW_MS = 3000;

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export function once(load) {
  const region = stack(empty("Loading…"));
  load().then((content) => fill(region, content), (error) => fill(region, failure(error)));
  return region;
}

// After a failure, what was last known stays in view, dimmed.
export function live(signal, load, everyMs = REFRESH_MS) {
  const [status, content] = [stack(), stack(empty("Loading…"))];
  let loaded = false;

  async function refresh() {
    const slow = setTimeout(() => {
      if (!status.hasChildNodes()) fill(status, notice("warn", "Waiting for the cluster…"));
    }, SLOW_MS);
    try {
      patch(content, stack(await load()));
      loaded = true;
      fill(status);
      content.classList.remove("stale");
    } catch (error) {
      patch(status, stack(failure(error, " Trying again.", loaded && " Below is what was last known.")));
      if (loaded) content.classList.add("stale");
      else fill(content);
    } finally {
      clearTimeout(slow);
    }
  }

  (async () => {
    while (!signal.aborted) {
      const began = performance.now();
      if (!document.hidden || !loaded) await refresh();
      // A cluster that is slow to answer gets at least as long a rest.
      await pause(Math.max(everyMs, performance.now() - began));
    }
  })();
  return stack(status, content);
}
