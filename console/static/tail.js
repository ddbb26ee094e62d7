// A topic's messages as they arrive, the newest first.

import { read } from "./api.js";
import { fill, h, patch } from "./dom.js";
import { count, plural } from "./format.js";
import { field, fields, form, go, number, submit, topicField } from "./forms.js";
import { pause } from "./loading.js";
import { MESSAGE_COLUMNS, messagesPage } from "./messages.js";
import { badge, button, card, empty, failure, notice, stack, table, tableRow } from "./parts.js";

const POLL_MS = 1000;
const MAX_ROWS = 200;
const COLUMNS = [["Queue", (message) => message.queue], ...MESSAGE_COLUMNS];

function follow({ topic, queue }, signal) {
  const [status, state, totals, list] = [stack(), h("span"), h("span", { class: "muted grow" }), table(COLUMNS, [])];
  const rows = list.querySelector("tbody");
  const toggle = button("Pause", () => {
    paused = !paused;
    showState();
  });
  let [paused, failed, cursor, skipped] = [false, false, null, 0];

  function showState() {
    fill(toggle, paused ? "Resume" : "Pause");
    if (paused) fill(state, badge("paused", "warn"));
    else fill(state, failed ? badge("interrupted", "bad") : badge("live", "good"));
    fill(totals, rows.childElementCount ? `The newest ${plural(rows.childElementCount, "message")}.` : "Waiting for messages…",
      skipped > 0 && ` ${count(skipped)} more came too fast to show.`);
    list.hidden = !rows.childElementCount;
  }

  async function poll() {
    const answer = await read("tail", { topic, queue, cursor }, signal);
    // The cursor stays too, so these come again on resuming.
    if (paused) return;
    cursor = answer.cursor;
    skipped += answer.skipped;
    for (const message of answer.messages) rows.prepend(tableRow(COLUMNS, message));
    while (rows.childElementCount > MAX_ROWS) rows.lastChild.remove();
    patch(status, stack(answer.unreachable > 0 && notice("warn", `${plural(answer.unreachable, "queue")} cannot be reached.`)));
  }

  (async () => {
    while (!signal.aborted) {
      if (!paused && !document.hidden) {
        try {
          await poll();
          failed = false;
        } catch (error) {
          failed = true;
          patch(status, stack(failure(error, " Trying again.")));
        }
        showState();
      }
      await pause(POLL_MS);
    }
  })();
  showState();
  return [status, card(topic, list, state, totals, toggle)];
}

export function tailPage(values, signal) {
  const controls = form((chosen) => go("tail", chosen), fields(
    topicField(values.topic, { required: true }),
    field("Queue", number("queue", values.queue, { placeholder: "all" })),
    submit("Follow")));
  return messagesPage("tail", values.topic, controls, values.topic
    ? follow(values, signal)
    : empty("Choose a topic", "A tail joins no group, and moves no offsets."));
}
