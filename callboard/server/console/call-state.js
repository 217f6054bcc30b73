// Where a call that needed an answer from outside stands, as its events tell it.

import { argumentsOf, clock } from "./format.js";

const RESULTS = { ok: "It gave", error: "It failed", unknown: "Its outcome is unknown", not_run: "It did not run" };
const MISHAPS = { error: ["failed", "failed"], unknown: ["unknown", "unknown"], not_run: ["stopped", "not run"] };

/** A decision also has `exact_arguments` if its call has. */
export const isEdit = (decision) => Boolean(decision.exact_arguments) && decision.exact_arguments !== decision.approval.exact_arguments;

export const awaitedOf = (event) => event.approval ?? event.pending;

/** One call may be asked about several times, as after an invalid edit. `awaited` is the newest request. */
export function standingOf(events) {
  const asked = events.findLast((event) => event.type === "approval" || event.type === "pending");
  const awaited = awaitedOf(asked);
  const answers = events.filter((event) => event.type === "decision" || event.type === "resolution");
  const answer = answers.find((event) => awaitedOf(event).id === awaited.id);
  const result = events.findLast((event) => event.type === "tool_result" && event.seq > asked.seq);
  return {
    awaited,
    answer,
    result,
    since: asked.at,
    isApproval: asked.type === "approval",
    lastAnswer: answers.at(-1),
    shownArguments: argumentsOf(answer?.exact_arguments ? answer : awaited),
    isOver: Boolean(result || (answer && !awaited.tool)),
  };
}

/** The badge's state and label. An approval is green only once its tool has succeeded. */
export function verdictOf({ awaited, answer, result, isApproval }) {
  if (!answer) return ["waiting", isApproval ? "needs approval" : awaited.tool ? "needs a result" : "needs an answer"];
  if (answer.outcome === "approved" && !result) return ["running", isEdit(answer) ? "edit sent" : "approved"];
  if (["approved", "ok"].includes(answer.outcome) && MISHAPS[result?.outcome]) return MISHAPS[result.outcome];
  return [answer.outcome, { ok: "answered", error: "failed" }[answer.outcome] ?? answer.outcome];
}

/** Who answered and when, and what came of it. */
export function outcomeOf({ awaited, answer, lastAnswer, result }) {
  if (!lastAnswer || (!answer && awaited.reason)) return "";
  const edited = isEdit(lastAnswer) ? "Edited and approved" : "Approved";
  const what = { approved: edited, denied: "Denied", ok: "Answered", error: "Reported as failed", expired: "Expired", lapsed: "Lapsed" };
  const by = lastAnswer.by ? ` by ${lastAnswer.by}` : "";
  const handedBack = lastAnswer.target ? `, with a handoff to ${lastAnswer.target}` : "";
  const came = result && RESULTS[result.outcome] && ` ${RESULTS[result.outcome]}${result.text ? `: ${result.text}` : "."}`;
  return `${what[lastAnswer.outcome]}${by} at ${clock(lastAnswer.at)}${handedBack}.${came || ""}`;
}
