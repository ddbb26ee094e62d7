// Fields, forms and dialogs.

import { link, read } from "./api.js";
import { fill, h } from "./dom.js";
import { button, failure, stack } from "./parts.js";

export const field = (label, control) => h("label", {}, h("span", {}, label), control);
export const fields = (...children) => h("div", { class: "fields" }, children);
export const submit = (text, kind = "primary") => h("button", { class: kind }, text);

export const input = (name, value, attributes = {}) =>
  h("input", { name, value, autocomplete: "off", spellcheck: "false", ...attributes });

export const number = (name, value, attributes = {}) => input(name, value, { type: "number", min: 0, ...attributes });
export const moment = (name, value) => input(name, value, { type: "datetime-local", step: 1 });
export const instant = (local) => (local ? new Date(local).toJSON() ?? local : null);

// An option is [value, label].
export const select = (name, chosen, options) =>
  h("select", { name }, options.map(([value, label]) => h("option", { value, selected: value === chosen }, label)));

export function form(onsubmit, ...children) {
  return h("form", {
    class: "stack",
    onsubmit(event) {
      event.preventDefault();
      onsubmit(Object.fromEntries(new FormData(event.target)));
    },
  }, children);
}

export const reload = () => dispatchEvent(new HashChangeEvent("hashchange"));

// Goes to a page, or loads it again if it is the present one.
export function go(page, values) {
  const before = location.hash;
  location.hash = link(page, values);
  if (location.hash === before) reload();
}

export const filterBox = (page, filter) =>
  form((values) => go(page, values),
    input("filter", filter, { type: "search", placeholder: "Filter by name", "aria-label": "Filter by name" }));

let lists = 0;

export function topicField(value, attributes) {
  const list = h("datalist", { id: `topics-${++lists}` });
  const suggest = ({ topics }) => fill(list, topics.map((name) => h("option", { value: name })));
  // Without suggestions a name can still be typed.
  const onfocus = () => list.childElementCount || read("names", {}).then(suggest, () => {});
  return field("Topic", [input("topic", value, { list: list.id, onfocus, ...attributes }), list]);
}

// A place in a queue. The offset and the time show only when they are chosen.
export function positionFields(label, values, ends) {
  const choice = select("position", values.position, [...ends, ["offset", "An offset"], ["time", "A time"]]);
  const controls = { offset: number("offset", values.offset), time: moment("time", values.time) };
  const labels = [field("Offset", controls.offset), field("Time", controls.time)];
  function update() {
    for (const [name, control] of Object.entries(controls)) {
      control.required = choice.value === name;
      control.disabled = control.parentNode.hidden = !control.required;
    }
  }
  choice.addEventListener("change", update);
  update();
  return [field(label, choice), labels];
}

export function openDialog(title, ...content) {
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() },
    stack(h("h2", {}, title), content));
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

export const dialogButtons = (...others) =>
  h("div", { class: "row end" }, button("Close", (event) => event.target.closest("dialog").close()), others);

// Shows what `work` returns, or why it failed. The button cannot be pressed again meanwhile.
export async function act(trigger, outcome, work) {
  trigger.disabled = true;
  fill(outcome, h("span", { class: "muted" }, "Working…"));
  try {
    fill(outcome, await work());
  } catch (error) {
    fill(outcome, failure(error));
  } finally {
    trigger.disabled = false;
  }
}
