// A message's content, in a table cell and in full. The server sends {text} or {hex}.

import { fill, h } from "./dom.js";
import { bytes } from "./format.js";
import { dialogButtons, openDialog } from "./forms.js";
import { formatJson } from "./json.js";
import { badge, button, code, facts, muted, notice } from "./parts.js";

const CELL_CHARACTERS = 120;

const pairs = (hex) => hex.replace(/(..)(?=.)/g, "$1 ");

function inline(content, most = Infinity) {
  if ("hex" in content) return [badge("hex"), " ", pairs(content.hex.slice(0, most))];
  if (!content.text) return muted("empty");
  return Array.from(content.text.slice(0, 2 * most)).slice(0, most).join("").replaceAll("\n", "↵");
}

export const cell = (content, kind = "") =>
  (content === null ? muted("–") : h("span", { class: `clip mono ${kind}` }, inline(content, CELL_CHARACTERS)));

export const textCell = (text, kind) => cell(text === null ? null : { text }, kind);

const hexDump = (hex) =>
  hex.match(/.{1,32}/g).map((line, index) => `${(index * 16).toString(16).padStart(6, "0")}  ${pairs(line)}`).join("\n");

function bodyView({ body, size }) {
  const formatted = "text" in body && formatJson(body.text);
  const raw = h("pre", { class: "body", hidden: Boolean(formatted) }, "hex" in body ? hexDump(body.hex) : body.text);
  const json = formatted && h("pre", { class: "body" }, formatted);
  const toggle = json && button("Show as sent", () => {
    [json.hidden, raw.hidden] = [raw.hidden, json.hidden];
    fill(toggle, raw.hidden ? "Show as sent" : "Show formatted");
  }, "small");
  return [
    h("div", { class: "row" },
      h("h2", {}, "Body"), "hex" in body && badge("hex"), json && badge("JSON"), h("span", { class: "muted grow" }, bytes(size)), toggle),
    json,
    size > 0 && raw,
  ];
}

// `sections` come between the facts and the content.
export function openMessage(title, message, about, sections) {
  const { headers, key, size } = message;
  openDialog(title,
    facts([["Id", code(message.id)], ...about, ["Key", key && code(inline(key))], ["Tag", message.tag]]),
    sections,
    headers.length > 0 && [h("h2", {}, "Headers"), facts(headers.map(([name, value]) => [name, code(inline(value))]))],
    bodyView(message),
    message.shown_bytes < size &&
      notice("warn", `These are the first ${bytes(message.shown_bytes)}. `, code("keelmq message get"), " prints it all."),
    dialogButtons());
}
