// Creating a topic, and changing its queues or its retention.

import { read, write } from "./api.js";
import { openChange } from "./confirm.js";
import { count, plural } from "./format.js";
import { field, fields, input, number } from "./forms.js";
import { muted, named, notice } from "./parts.js";

const retentionHint = () => muted("A retention is a time with its unit, such as 90m, 12h or 365d, or forever, or default.");

export const openCreateTopic = () => openChange({
  title: "Create a topic",
  confirm: "Confirm creation",
  controls: [
    fields(
      field("Name", input("name", "", { required: true })),
      field("Queues", number("queues", 4, { min: 1, required: true })),
      field("Retention", input("retention", "", { placeholder: "default" }))),
    retentionHint(),
  ],
  plan: (values) => ({
    summary: notice("", `This creates ${values.name} with ${plural(Number(values.queues), "queue")}, `,
      `and the retention ${values.retention || "of its brokers"}. Queues can be added later, but not removed.`),
    async apply() {
      const topic = await write("create-topic", values);
      return notice("good", "The topic ", named("topic", topic.name), ` is ready, with ${plural(topic.queues, "queue")}.`);
    },
  }),
});

async function planQueues(name, wanted) {
  const topic = await read("topic", { name });
  const present = topic.queues.length + Object.keys(topic.unreachable).length;
  if (wanted < present) throw new Error(`queues cannot be removed, and ${name} has ${count(present)}`);
  if (wanted === present) return notice("", `It already has ${plural(present, "queue")}.`);
  return notice("warn", `It grows from ${count(present)} to ${count(wanted)} queues, for good. `,
    "Keys move to other queues, so a key's new messages can overtake its older ones.");
}

async function planChange(name, { queues, retention }) {
  if (!queues && !retention) throw new Error("give the queues, the retention or both");
  const growth = queues !== "" && await planQueues(name, Number(queues));
  const preview = retention !== "" && await read("preview-retention", { topic: name, retention });
  const shorten = Boolean(preview.is_shorter || preview.messages);
  return {
    dangerous: shorten,
    summary: [
      growth,
      preview && notice(shorten ? "bad" : "", `The retention goes from ${preview.old_retention} to ${preview.new_retention}. `,
        shorten ? `That deletes ${plural(preview.messages, "message")} at once, read or not, for good.` : "No message is deleted."),
    ],
    async apply() {
      const topic = await write("update-topic", { name, queues, retention, shorten });
      return notice("good", `It now has ${plural(topic.queues, "queue")}, and the retention ${topic.retention}.`);
    },
  };
}

export const openChangeTopic = (name) => openChange({
  title: `Change the topic ${name}`,
  confirm: "Confirm change",
  controls: [
    fields(
      field("Queues", number("queues", "", { min: 1, placeholder: "unchanged" })),
      field("Retention", input("retention", "", { placeholder: "unchanged" }))),
    retentionHint(),
  ],
  plan: (values) => planChange(name, values),
});
