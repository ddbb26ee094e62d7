// The dialogs through which every change goes. Nothing is written until its confirmation.

import { fill } from "./dom.js";
import { act, dialogButtons, form, openDialog, reload, submit } from "./forms.js";
import { button, stack } from "./parts.js";

// Asks one question. `apply` makes the change, and returns what to show.
export function openConfirmation({ title, question, confirm: label, apply }) {
  const outcome = stack();
  const confirm = button(label, () => act(confirm, outcome, async () => {
    const shown = await apply();
    confirm.hidden = true;
    dialog.onclose = reload;
    return shown;
  }), "danger");
  const dialog = openDialog(title, question, outcome, dialogButtons(confirm));
}

// A form, then a summary, and then a confirmation of exactly what was summed up.
// `plan` takes the form's values, and returns {summary, apply, dangerous}.
export function openChange({ title, controls, review: reviewLabel = "Review", confirm: confirmLabel, plan }) {
  const outcome = stack();
  const review = submit(reviewLabel);
  // The second click of a double click on `review` lands here, and confirms nothing.
  const confirm = button(confirmLabel, (event) => event.detail > 1 || apply());
  let planned = null;
  let edits = 0;

  function offer(change) {
    planned = change;
    confirm.className = change?.dangerous ? "danger" : "primary";
    confirm.hidden = !change;
    review.hidden = Boolean(change);
  }

  function apply() {
    const change = planned;
    offer(null);
    act(review, outcome, change.apply);
  }

  const content = form((values) => act(review, outcome, async () => {
    const editsBefore = edits;
    offer(null);
    const change = await plan(values);
    if (edits !== editsBefore) return null;
    offer(change);
    return change.summary;
  }), controls, outcome, dialogButtons(review, confirm));
  content.addEventListener("input", () => {
    edits += 1;
    offer(null);
    fill(outcome);
  });
  offer(null);
  openDialog(title, content);
}
