import { link, write } from "./api.js";
import { openChange } from "./confirm.js";
import { h } from "./dom.js";
import { field, fields, input, select, topicField } from "./forms.js";
import { notice } from "./parts.js";

function parseHeaders(text) {
  return Object.fromEntries(text.split("\n").filter((line) => line.trim()).map((line) => {
    const colon = line.indexOf(":");
    if (colon < 1) throw new Error("write each header as name: value");
    return [line.slice(0, colon).trim(), line.slice(colon + 1).trim()];
  }));
}

function plan({ body, headers: lines, ...values }) {
  const headers = parseHeaders(lines);
  return {
    summary: notice("warn", `This is a real message: every group that reads ${values.topic} will get it.`),
    async apply() {
      const sent = await write("send", values, { body, headers });
      const href = link("messages", { topic: sent.topic, queue: sent.queue, position: "offset", offset: sent.offset });
      return notice("good", `Stored in queue ${sent.queue} at offset ${sent.offset}. `, h("a", { href }, "Show it"));
    },
  };
}

export const openSend = (topic = "") => openChange({
  title: "Send a test message",
  confirm: "Confirm send",
  controls: [
    fields(
      topicField(topic, { required: true }),
      field("Key", input("key", "", { placeholder: "optional" })),
      field("Tag", input("tag", "", { placeholder: "optional" })),
      field("The body is", select("encoding", "text", [["text", "Text"], ["hex", "Hex"]]))),
    field("Body", h("textarea", { name: "body", rows: 6, spellcheck: "false", autofocus: Boolean(topic) })),
    field("Headers", h("textarea", { name: "headers", rows: 2, spellcheck: "false", placeholder: "name: value, one a line" })),
  ],
  plan,
});
