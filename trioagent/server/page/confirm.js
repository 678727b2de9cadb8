// Asking before something that cannot be taken back.

import { byId, show } from "./dom.js";
import { checkGuards } from "./guard.js";

/** Return whether the person has agreed. The focus begins on Cancel, so a second Enter does no harm. */
export async function confirm(title, body, action) {
  const dialog = byId("confirm");
  if (dialog.open) return false;
  show(byId("confirm-title"), title);
  show(byId("confirm-body"), body);
  show(byId("confirm-action"), action);
  dialog.showModal();
  checkGuards();
  return new Promise((resolve) => {
    dialog.onsubmit = ({ submitter }) => resolve(submitter === byId("confirm-action"));
    dialog.oncancel = () => resolve(false);
    // A browser may close a dialog with no other event. One that is open again belongs to a later call.
    dialog.onclose = () => dialog.open || resolve(false);
  });
}
