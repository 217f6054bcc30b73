// Signing in and out.

import { api, pause } from "./api.js";
import { byId } from "./dom.js";
import { setToken, signOut, token } from "./session.js";

let identity = {};

/** The `name` of whoever has signed in, and the `tenant` that they are confined to. */
export const me = () => identity;

export const isRefusal = (error) => error.status === 401 || error.status === 403;

/** Asks for a token until the server takes one. `showForm` and `setOffline` change the page meanwhile. */
export async function signIn(showForm, setOffline) {
  const form = document.querySelector("#sign-in form");
  form.addEventListener("submit", (event) => event.preventDefault());
  for (let asked = false; ; ) {
    try {
      return showIdentity(await api("me"));
    } catch (error) {
      setOffline(!isRefusal(error));
      if (!isRefusal(error)) {
        await pause(2000);
        continue;
      }
    }
    showForm();
    byId("refused").textContent = asked ? "That is not the staff token." : "";
    byId("token").select();
    await new Promise((resolve) => form.addEventListener("submit", resolve, { once: true }));
    setToken(byId("token").value.replace(/[^!-~]/g, ""));
    asked = true;
  }
}

function showIdentity(given) {
  identity = given;
  byId("token").value = "";
  byId("me").textContent = [given.name, given.tenant].filter(Boolean).join(" at ");
  document.querySelector('[data-view="actors"]').hidden = Boolean(given.tenant); // They serve all tenants.
  // A sign-in by the application's own cookie is the application's to end.
  Object.assign(byId("sign-out"), { hidden: token() === null, onclick: signOut });
}
