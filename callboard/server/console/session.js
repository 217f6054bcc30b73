// The token, and all else that a tab keeps for whoever has signed in. Signing out ends that in every tab.

const PREFIX = "callboard.";
const TOKEN = `${PREFIX}token`;
/** In local storage it changes with each sign-out. A tab that slept or was closed then still finds out. */
const SIGN_OUT = `${PREFIX}sign-out`;

const lastSignOut = () => localStorage.getItem(SIGN_OUT) ?? "";

export const token = () => sessionStorage.getItem(TOKEN);

export function setToken(given) {
  sessionStorage.setItem(TOKEN, given);
  sessionStorage.setItem(SIGN_OUT, lastSignOut());
}

export function signOut() {
  localStorage.setItem(SIGN_OUT, Date.now());
  leave();
}

function leave() {
  for (const key of Object.keys(sessionStorage)) if (key.startsWith(PREFIX)) sessionStorage.removeItem(key);
  document.body.hidden = true;
  history.replaceState(null, "", "#/");
  location.reload();
}

function followSignOut() {
  if (token() !== null && sessionStorage.getItem(SIGN_OUT) !== lastSignOut()) leave();
}

/** The server prints its token in the console's address, where it must not stay. */
function takeTokenFromAddress() {
  const [, given] = location.hash.match(/^#token=([!-~]+)$/) ?? [];
  if (given) setToken(given), history.replaceState(null, "", "#/");
  return Boolean(given);
}

takeTokenFromAddress();
followSignOut();
addEventListener("hashchange", () => takeTokenFromAddress() && location.reload());
for (const type of ["storage", "pageshow", "visibilitychange"]) addEventListener(type, followSignOut);
