// Shows the page that the address names, or asks for a token.

import { session } from "./api.js";
import { clusterPage } from "./cluster.js";
import { deadLettersPage } from "./dead-letters.js";
import { fill, h } from "./dom.js";
import { field, form, input, submit } from "./forms.js";
import { groupPage, groupsPage } from "./groups.js";
import { browsePage, searchPage } from "./messages.js";
import { overviewPage } from "./overview.js";
import { empty, failure, muted } from "./parts.js";
import { forgetSeries } from "./series.js";
import { tailPage } from "./tail.js";
import { topicPage, topicsPage } from "./topics.js";
import { waitingPage } from "./waiting.js";
import { showTitle, startWatching, stopWatching } from "./watch.js";

// Each with the tab that it belongs to.
const PAGES = new Map([
  ["overview", [overviewPage, "overview"]],
  ["cluster", [clusterPage, "cluster"]],
  ["topics", [topicsPage, "topics"]],
  ["topic", [topicPage, "topics"]],
  ["groups", [groupsPage, "groups"]],
  ["group", [groupPage, "groups"]],
  ["messages", [browsePage, "messages"]],
  ["search", [searchPage, "messages"]],
  ["tail", [tailPage, "messages"]],
  ["waiting", [waitingPage, "waiting"]],
  ["dead-letters", [deadLettersPage, "dead-letters"]],
]);
const UNKNOWN = [() => empty("There is no such page", "Choose one above."), null];

const signOut = document.querySelector("#sign-out");
let visit = new AbortController();

function show(page) {
  visit.abort();
  visit = new AbortController();
  for (const dialog of document.querySelectorAll("dialog")) dialog.remove();
  signOut.hidden = !session.token;
  fill(document.querySelector("main"), page(visit.signal));
}

function route() {
  const [, name, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/);
  const [page, tab] = PAGES.get(name || "overview") ?? UNKNOWN;
  showTitle("KeelMQ");
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${tab}` ? "page" : null;
    if (link.ariaCurrent) showTitle(`${link.textContent} · KeelMQ`);
  }
  show((signal) => page(Object.fromEntries(new URLSearchParams(query)), signal));
}

function useToken(token) {
  session.token = token;
  forgetSeries();
  startWatching();
  route();
}

session.onRefused = (message) => {
  const refused = session.token && failure({ message });
  session.token = null;
  stopWatching();
  const token = input("token", "", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", maxlength: 1024 });
  show(() => h("div", { class: "card narrow" }, form((values) => useToken(values.token.trim()),
    h("h1", {}, "Sign in"),
    muted("This cluster needs a token. You will see and do only what yours allows, and it is kept until you close this tab."),
    refused,
    field("Token", token),
    submit("Sign in"))));
  token.focus();
};

signOut.addEventListener("click", () => useToken(null));
addEventListener("hashchange", route);
startWatching();
route();
