// Calls to /api. Addresses are relative, so the console also works where the app is mounted.

import { fromJson } from "./format.js";

const TOKEN = "callboard.token";

export const setToken = (token) => sessionStorage.setItem(TOKEN, token);

export const conversationPath = (id) => `conversations/${encodeURIComponent(id)}`;

export const conversationLink = (id) => `#/c/${encodeURIComponent(id)}`;

async function request(path, { method, body, headers, signal }) {
  const token = sessionStorage.getItem(TOKEN);
  const response = await fetch(`api/${path}`, {
    method,
    signal,
    body: body && JSON.stringify(body),
    headers: {
      ...headers,
      ...(body && { "content-type": "application/json" }),
      ...(token && { authorization: `Bearer ${token}` }),
    },
  });
  if (response.ok) return response;
  const problem = (await response.json().catch(() => null))?.error;
  throw Object.assign(new Error(problem?.message ?? `The server answered ${response.status}.`), {
    status: response.status,
  });
}

export async function api(path, method = "GET", body = undefined) {
  const response = await request(path, { method, body });
  return response.status === 204 ? null : fromJson(await response.text());
}

/** Follows a conversation until `signal` aborts. After `onConnect`, unfinished text comes from its start. */
export async function follow(id, signal, onConnect, onEvents) {
  let last = 0;
  while (!signal.aborted) {
    try {
      const headers = { "last-event-id": String(last) };
      const response = await request(`${conversationPath(id)}/events?follow=true&html=true`, { headers, signal });
      onConnect();
      for await (const events of batches(response)) {
        if (signal.aborted) return;
        last = events.findLast((event) => event.seq)?.seq ?? last;
        onEvents(events);
      }
    } catch (error) {
      // A broken connection is made again below. A refusal would only be repeated.
      if (error.status < 500 && error.status !== 429) throw error;
    }
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

async function* batches(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = chunk.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    const data = lines.filter((line) => line.startsWith("data: ")).map((line) => fromJson(line.slice(6)));
    yield data.filter((event) => event.type);
  }
}
