// The server pushes each change of the inbox to the tab that holds the streams. Any other tab in sight has to ask.

import { pause, request } from "./api.js";
import { batches, streamSignal } from "./following.js";

const AGAIN_MILLISECONDS = 1000;
const ASK_MILLISECONDS = 2000;

/** Never ends. `onChange` is given the counts of what waits, and `onBack` is called when a broken stream is whole again. */
export async function followInbox(onChange, onBack) {
  for (let wasBroken = false; ; ) {
    const signal = streamSignal();
    try {
      if (signal || !document.hidden) {
        const response = await request(`inbox/events?follow=${Boolean(signal)}`, { signal });
        if (wasBroken) onBack();
        for await (const frames of batches(response)) {
          const counts = frames.findLast((frame) => !frame.error);
          if (counts) onChange(counts);
        }
      }
      wasBroken = Boolean(signal);
    } catch {
      wasBroken = !signal?.aborted; // The page's own refresh tells of a server that is away, and of a token that has expired.
    }
    await pause(signal ? AGAIN_MILLISECONDS : ASK_MILLISECONDS);
  }
}
