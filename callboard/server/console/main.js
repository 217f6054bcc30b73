// Starts the console: signing in, the theme, and the view that the address names.

import { api, setToken } from "./api.js";
import { byId, icon } from "./dom.js";
import { useAgents } from "./format.js";
import { clearDecided, refreshInbox } from "./inbox.js";
import { refreshActors, refreshList, showMore } from "./overview.js";
import { ConversationView } from "./conversation-view.js";

const REFRESH_MILLISECONDS = 2000;
const THEME = "callboard.theme";

function setUpTheme() {
  const root = document.documentElement;
  root.style.colorScheme = localStorage.getItem(THEME) ?? "";
  byId("theme").append(icon("theme"));
  byId("theme").addEventListener("click", () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    root.style.colorScheme = (root.style.colorScheme || system) === "dark" ? "light" : "dark";
    localStorage.setItem(THEME, root.style.colorScheme);
  });
}

function showView(name) {
  for (const view of document.querySelectorAll("main")) view.hidden = view.id !== name;
  for (const link of document.querySelectorAll("[data-view]")) link.ariaCurrent = link.dataset.view === name ? "page" : null;
}

function showPane(name) {
  byId("conversation-view").dataset.pane = name;
  for (const button of document.querySelectorAll(".panes button")) button.ariaPressed = button.dataset.pane === name;
}

const isRefusal = (error) => error.status === 401 || error.status === 403;

async function signIn() {
  const form = document.querySelector("#sign-in form");
  form.addEventListener("submit", (event) => event.preventDefault());
  for (let asked = false; ; ) {
    try {
      return await Promise.all([api("team"), api("suggestions")]);
    } catch (error) {
      byId("offline").hidden = isRefusal(error);
      if (!isRefusal(error)) {
        await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
        continue;
      }
    }
    showView("sign-in");
    byId("refused").textContent = asked ? "That is not the staff token." : "";
    byId("token").select();
    await new Promise((resolve) => form.addEventListener("submit", resolve, { once: true }));
    setToken(byId("token").value.replace(/[^!-~]/g, ""));
    asked = true;
  }
}

setUpTheme();
const [team, suggestions] = await signIn();
useAgents(team.agents);
byId("team-name").textContent = team.name;
document.title = `${team.name} · Callboard`;
const conversationView = new ConversationView(team, suggestions, refresh);

async function refresh() {
  try {
    await Promise.all([
      refreshInbox(),
      !byId("conversation-view").hidden && refreshList(() => conversationView.id),
      !byId("actors").hidden && refreshActors(team),
    ]);
    byId("offline").hidden = true;
  } catch (error) {
    if (isRefusal(error)) location.reload(); // The token has been changed.
    byId("offline").hidden = false;
  }
}

function route() {
  const [, view, id] = location.hash.split("/");
  const isConversation = !["approvals", "actors"].includes(view);
  showView(isConversation ? "conversation-view" : view);
  if (isConversation) {
    conversationView.open(view === "c" && id ? decodeURIComponent(id) : null);
    showPane("chat");
    if (!conversationView.id) byId("text").focus();
  }
  refresh();
}

for (const button of document.querySelectorAll(".panes button")) {
  button.addEventListener("click", () => showPane(button.dataset.pane));
}
document.querySelector(".list").addEventListener("click", (event) => event.target.closest("a") && showPane("chat"));
byId("status-filter").addEventListener("change", refresh);
byId("older").addEventListener("click", () => (showMore(), refresh()));
byId("clear").addEventListener("click", clearDecided);
addEventListener("hashchange", route);
route();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
  if (!document.hidden) await refresh();
}
