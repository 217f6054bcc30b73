// Starts the console: the theme, the view that the address names, and keeping it up to date.

import { refreshActors } from "./actors.js";
import { api, pause } from "./api.js";
import { forgetOutage } from "./card.js";
import { markOpen, refreshList } from "./conversation-list.js";
import { ConversationView } from "./conversation-view.js";
import { closeDialog } from "./dialog.js";
import { byId, redraw, render } from "./dom.js";
import { findErased } from "./erasures.js";
import { clock, useAgents } from "./format.js";
import { icon } from "./icons.js";
import { followInbox } from "./inbox-changes.js";
import { refreshInbox, takeInboxChange } from "./inbox.js";
import { refreshOverview } from "./overview.js";
import { isRefusal, signIn } from "./sign-in.js";

const REFRESH_MILLISECONDS = 2000;
const STALE_MILLISECONDS = 5000;
const THEME = "callboard.theme";

let freshAt = null;

function setUpTheme() {
  const root = document.documentElement;
  root.style.colorScheme = localStorage.getItem(THEME) ?? "";
  render(byId("theme"), icon("theme"));
  byId("theme").addEventListener("click", () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    root.style.colorScheme = (root.style.colorScheme || system) === "dark" ? "light" : "dark";
    localStorage.setItem(THEME, root.style.colorScheme);
  });
}

function showView(name) {
  for (const view of document.querySelectorAll("main")) {
    if (!view.hidden) view.scrolledTo = view.scrollTop; // Hiding it would lose that.
    view.hidden = view.id !== name;
    view.scrollTop = view.scrolledTo ?? 0;
  }
  for (const link of document.querySelectorAll("[data-view]")) link.ariaCurrent = link.dataset.view === name ? "page" : null;
  byId("skip").hidden = name !== "conversation-view";
}

function showPane(name) {
  byId("conversation-view").dataset.pane = name;
  for (const button of document.querySelectorAll(".panes button")) button.ariaPressed = button.dataset.pane === name;
}

function setOffline(isOffline) {
  const since = freshAt ? ` What you see is stale: it is from ${clock(freshAt / 1000)}.` : "";
  render(byId("offline"), `The server is not answering.${since} Trying again…`);
  if (!isOffline && !byId("offline").hidden) forgetOutage(), redraw();
  byId("offline").hidden = !isOffline;
}

setUpTheme();
if (!JSON.rawJSON) {
  Object.assign(byId("offline"), { textContent: "This browser would round long numbers. Please use a newer one.", hidden: false });
  await new Promise(() => {});
}
await signIn(() => showView("sign-in"), setOffline);
const [team, suggestions] = await Promise.all([api("team"), api("suggestions")]);
useAgents(team.agents);
byId("team-name").textContent = team.name;
document.title = `${team.name} · Callboard`;
const conversationView = new ConversationView(team, suggestions, refresh);

async function refresh() {
  // A server that hangs gives no error.
  const overdue = setTimeout(() => setOffline(true), STALE_MILLISECONDS);
  try {
    await Promise.all([
      refreshInbox(),
      // Also while hidden, so that they keep nothing of an erased conversation.
      refreshList(),
      conversationView.refresh(),
      findErased(),
      refreshOverview(),
      !byId("actors").hidden && refreshActors(team),
    ].map((work) => work && work.finally(redraw)));
    freshAt = Date.now();
    setOffline(false);
  } catch (error) {
    if (isRefusal(error)) location.reload(); // The token has been changed, or has expired.
    setOffline(true);
  }
  clearTimeout(overdue);
}

/** An address that was typed or cut short may have a % that begins no escape. */
function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

function route() {
  closeDialog();
  const [, view, id] = location.hash.split("/");
  const isConversation = !(["approvals", "overview", "actors"].includes(view) && !document.querySelector(`[data-view="${view}"]`).hidden);
  showView(isConversation ? "conversation-view" : view);
  if (isConversation) {
    conversationView.open(view === "c" && id ? decoded(id) : null);
    markOpen(conversationView.id);
    showPane(view === "list" ? "list" : "chat");
    if (!conversationView.id && view !== "list") requestAnimationFrame(() => byId("text").focus());
  }
  redraw();
  refresh();
}

for (const button of document.querySelectorAll(".panes button")) button.onclick = () => showPane(button.dataset.pane);
document.querySelector(".list").addEventListener("click", (event) => event.target.closest("a") && showPane("chat"));
byId("skip").onclick = () => (showPane("chat"), byId(byId("text").hidden ? "as-customer" : "text").focus());
addEventListener("hashchange", route);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
route();
followInbox(takeInboxChange, forgetOutage);
for (;;) {
  await pause(REFRESH_MILLISECONDS);
  if (!document.hidden) await refresh();
}
