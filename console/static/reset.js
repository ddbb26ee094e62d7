// Moving a group's offsets: a preview first, and then a confirmation of exactly that request.

import { write } from "./api.js";
import { openChange } from "./confirm.js";
import { count, plural } from "./format.js";
import { field, fields, instant, number, positionFields, topicField } from "./forms.js";
import { badge, card, muted, notice, table } from "./parts.js";

function effect({ old_offset: from, new_offset: to }) {
  if (from === null) return muted("starts here");
  if (from === to) return muted("no change");
  return to > from ? badge(`skips ${plural(to - from, "message")}`, "bad") : badge(`repeats ${plural(from - to, "message")}`, "warn");
}

const changeTable = (changes) => card(null, table([
  ["Topic", (change) => change.topic],
  ["Queue", (change) => change.queue],
  ["From", (change) => count(change.old_offset), "number"],
  ["To", (change) => count(change.new_offset), "number"],
  ["Effect", effect],
], changes));

export const openReset = (group) => openChange({
  title: `Reset the offsets of ${group}`,
  review: "Preview",
  confirm: "Confirm reset",
  controls: fields(
    topicField("", { placeholder: "all" }),
    field("Queue", number("queue", "", { placeholder: "all" })),
    positionFields("Move to", {}, [["earliest", "The earliest"], ["latest", "The end"]])),
  async plan(values) {
    const request = { ...values, group, time: instant(values.time) };
    const { changes: planned } = await write("reset", { ...request, dry_run: true });
    return {
      dangerous: true,
      summary: [changeTable(planned), notice("warn", "Nothing has changed yet. Once you confirm, running members go on from the new offsets.")],
      async apply() {
        const { changes } = await write("reset", { ...request, dry_run: false });
        return [changeTable(changes), notice("good", `Reset ${plural(changes.length, "queue")}.`)];
      },
    };
  },
});
