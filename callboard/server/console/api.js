// Calls to /api. Addresses are relative, so the console also works where the app is mounted.

import { fromJson } from "./format.js";
import { token } from "./session.js";

const READ_MILLISECONDS = 15_000;
const WRITE_MILLISECONDS = 60_000;

export const conversationPath = (id) => `conversations/${encodeURIComponent(id)}`;

export const conversationLink = (id) => `#/c/${encodeURIComponent(id)}`;

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// Unlike `randomUUID`, this also works on a page that is served without TLS.
export const newId = () => `turn_${[...crypto.getRandomValues(new Uint32Array(3))].map((part) => part.toString(36)).join("")}`;

export async function request(path, { method, body, headers, signal }) {
  const response = await fetch(`api/${path}`, {
    method,
    signal,
    body: body && JSON.stringify(body),
    headers: {
      ...headers,
      ...(body && { "content-type": "application/json" }),
      ...(token() && { authorization: `Bearer ${token()}` }),
    },
  }).catch(() => {
    throw new Error("The server did not answer. Trying again is safe.");
  });
  if (response.ok) return response;
  const problem = (await response.json().catch(() => null))?.error;
  throw Object.assign(new Error(problem?.message ?? `The server answered ${response.status}.`), { status: response.status });
}

export async function api(path, method = "GET", body = undefined) {
  const signal = AbortSignal.timeout(method === "GET" ? READ_MILLISECONDS : WRITE_MILLISECONDS);
  const response = await request(path, { method, body, signal });
  return response.status === 204 ? null : fromJson(await response.text());
}
