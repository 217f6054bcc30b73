// Following a conversation's events. A browser allows six connections to a server over all its tabs, so only the tab
// that was used last holds streams. The others ask for new events every second.

import { conversationPath, pause, request } from "./api.js";
import { fromJson } from "./format.js";

const POLL_MILLISECONDS = 1000;

const tabs = new BroadcastChannel("callboard.stream");
/** When this tab took the stream, or 0 if another has it. */
let takenAt = 0;
let connection = new AbortController();

function takeStream() {
  if (!takenAt && !document.hidden) tabs.postMessage((takenAt = Date.now()));
}

tabs.onmessage = ({ data }) => {
  if (!takenAt || data < takenAt) return;
  connection.abort();
  [takenAt, connection] = [0, new AbortController()];
};
for (const type of ["focus", "pointerdown", "keydown", "visibilitychange"]) addEventListener(type, takeStream);
takeStream();

/** Aborts when another tab takes the streams. Undefined if one has. */
export const streamSignal = () => (takenAt ? connection.signal : undefined);

/** Goes on until `signal` aborts. After `onConnect`, unfinished text comes from its start. */
export async function follow(id, signal, onConnect, onEvents) {
  takeStream();
  for (let last = 0; !signal.aborted; await pause(POLL_MILLISECONDS)) {
    try {
      const response = await request(`${conversationPath(id)}/events?html=true&${takenAt ? "follow=true" : "live=false"}`, {
        headers: { "last-event-id": String(last) },
        signal: AbortSignal.any([signal, connection.signal]),
      });
      onConnect();
      for await (const frames of batches(response)) {
        if (signal.aborted) return;
        const events = frames.filter((frame) => frame.type);
        last = events.findLast((event) => event.seq)?.seq ?? last;
        onEvents(events);
      }
    } catch (error) {
      // A broken connection is made again. A refusal would only be repeated.
      if (error.status < 500 && error.status !== 429) throw error;
    }
  }
}

export async function* batches(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = chunk.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    yield lines.filter((line) => line.startsWith("data: ")).map((line) => fromJson(line.slice(6)));
  }
}
