// Stop cancels the turn that was shown when it was pressed, and no other.

import { api, conversationPath } from "./api.js";
import { byId, guarded, PAUSE_MILLISECONDS } from "./dom.js";

const button = byId("stop");
let target = null;
let pause;

/** With a null `turn`, there is nothing to stop. */
export function offerStop(conversation, turn) {
  // A press that comes just as the next turn begins was meant for the one before.
  if (turn && target?.conversation === conversation && target.turn !== turn) ignorePresses();
  target = turn && { conversation, turn };
  button.hidden = !target;
}

function ignorePresses() {
  button.ariaDisabled = "true";
  clearTimeout(pause);
  pause = setTimeout(() => (button.ariaDisabled = null), PAUSE_MILLISECONDS);
}

button.onclick = guarded(({ detail }) => {
  if (!target || detail > 1 || button.ariaDisabled) return;
  ignorePresses();
  return api(`${conversationPath(target.conversation)}/cancel`, "POST", { turn: target.turn });
});
