// The pieces that pages are made of.

import { link } from "./api.js";
import { h } from "./dom.js";
import { sentence } from "./format.js";

export const stack = (...children) => h("div", { class: "stack" }, children);
export const heading = (title, ...actions) => h("div", { class: "row" }, h("h1", {}, title), actions);
export const badge = (text, tone = "") => h("span", { class: `badge ${tone}` }, text);
export const muted = (...text) => h("span", { class: "muted" }, text);
export const code = (text) => h("code", {}, text);
export const button = (text, onclick, kind) => h("button", { type: "button", class: kind, onclick }, text);
export const linkButton = (text, href) => h("a", { class: "button", href }, text);
export const named = (page, name) => h("a", { href: link(page, { name }) }, name);

export const notice = (tone, ...text) =>
  h("div", { class: `notice ${tone}`, role: tone === "bad" ? "alert" : "status" }, text);

export const failure = (error, ...more) =>
  notice("bad", `${sentence(error.message)}.`,
    error.outcome_unknown && " It may have happened all the same: check before you repeat it.", more);

export const empty = (title, ...hint) => h("div", { class: "card empty" }, h("h2", {}, title), hint);

export const card = (title, content, ...notes) =>
  h("section", { class: "card" }, title && h("div", { class: "row" }, h("h2", {}, title), notes), content);

export const stats = (...entries) =>
  h("div", { class: "stats" }, entries.map(([label, value, tone]) =>
    h("div", { class: "card" }, muted(label), h("strong", { class: tone }, value))));

// A tab is [label, address, whether it is the present one].
export const tabs = (entries) =>
  h("div", { class: "tabs" }, entries.map(([label, href, chosen]) => h("a", { href, "aria-current": chosen && "page" }, label)));

// A column is [title, a function of the row, its class].
export const tableRow = (columns, row) =>
  h("tr", {}, columns.map(([title, cell, kind]) => h("td", { class: kind, "data-title": title }, cell(row))));

// On a narrow screen each row becomes a block, unless the table's kind is "slim".
export function table(columns, rows, kind = "stacking") {
  const head = h("tr", {}, columns.map(([title, , columnKind]) => h("th", { class: columnKind }, title)));
  const body = rows.map((row) => tableRow(columns, row));
  return h("div", { class: "scroll" }, h("table", { class: kind }, h("thead", {}, head), h("tbody", {}, body)));
}

export function pager(name, { page, pages }, filter) {
  return pages > 1 && h("div", { class: "row end" },
    muted(`Page ${page + 1} of ${pages}`),
    page > 0 && linkButton("Previous", link(name, { filter, page: page - 1 })),
    page + 1 < pages && linkButton("Next", link(name, { filter, page: page + 1 })));
}

// Shows only a few facts: those whose value is missing are left out.
export const facts = (entries) =>
  h("dl", {}, entries.filter(([, value]) => value !== null && value !== undefined && value !== false)
    .map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));
