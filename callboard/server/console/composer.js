// The box in which the customer's message is written. Each conversation has its own draft and attachments.
// Where a person is to answer, staff would take it for their own, so there it opens only if they ask.

import { api, conversationPath, newId } from "./api.js";
import { byId, el, guarded, render } from "./dom.js";
import { draftOf, setDraft } from "./drafts.js";
import { holdsConversations, summaryOf } from "./erasures.js";
import { dataUrlOf } from "./format.js";
import { icon } from "./icons.js";

const read = async (file) => ({ kind: file.type.startsWith("image/") ? "image" : "file", url: await dataUrlOf(file), filename: file.name });

export class Composer {
  /** Null for a new conversation. */
  #conversation = null;
  #files = new Map();
  #sending = Promise.resolve();
  #sendingCount = 0;
  /** The conversation whose next message staff have chosen to write as the customer. */
  #chosen = null;

  /** `onSent` is given the conversation that was open, and the one that got the message. */
  constructor(team, onSent) {
    Object.assign(this, { team, onSent });
    const [text, picker] = [byId("text"), byId("picker")];
    const submit = guarded((event) => (event.preventDefault(), this.#submit()));
    byId("composer").onsubmit = submit;
    text.onkeydown = (event) => void (event.key === "Enter" && !event.shiftKey && !event.isComposing && submit(event));
    text.oninput = () => setDraft(this.#conversation, "message", text.value || null);
    text.onpaste = guarded((event) => this.#attach(this.#conversation, event.clipboardData.files));
    picker.onchange = guarded(() => (this.#attach(this.#conversation, picker.files), (picker.value = "")));
    byId("attach").onclick = () => picker.click();
    render(byId("attach"), icon("clip"));
    byId("as-customer").onclick = guarded(() => {
      this.#chosen = this.#conversation;
      requestAnimationFrame(() => text.focus());
    });
    holdsConversations(() => this.#files.keys(), (id) => (this.#files.delete(id), this.#write(id, "")));
  }

  get isSending() {
    return this.#sendingCount > 0;
  }

  open(conversation) {
    [this.#conversation, this.#chosen] = [conversation, null];
    byId("text").value = draftOf(conversation, "message") ?? "";
  }

  /** Of a summary. Nobody has taken over a conversation that has had no turn. */
  #isForStaff({ agent, turns, pending = [] }) {
    const isPerson = turns !== 0 && this.team.agents.some((one) => one.name === agent && one.kind === "person");
    return isPerson || pending.some((one) => !one.tool && !one.background);
  }

  /** `drawReplyBox` is told whether staff may want their own box, and says whether it is shown. */
  draw(standing, drawReplyBox) {
    const isShut = this.#conversation !== this.#chosen && Boolean(this.#conversation) && this.#isForStaff(standing);
    for (const id of ["files", "text", "attach", "send"]) byId(id).hidden = isShut;
    byId("as-customer").hidden = !isShut;
    byId("takeover").hidden = drawReplyBox(isShut) || !isShut;
    const files = this.#files.get(this.#conversation) ?? [];
    const chip = (file) => {
      const onclick = () => this.#files.set(this.#conversation, files.filter((other) => other !== file));
      return el("button", { type: "button", class: "chip", "aria-label": `Remove ${file.name}`, onclick }, `${file.name} ×`);
    };
    render(byId("files"), files.map(chip));
  }

  #attach(conversation, files) {
    if (files.length) this.#files.set(conversation, [...(this.#files.get(conversation) ?? []), ...files]);
  }

  #write(conversation, text) {
    setDraft(conversation, "message", text || null);
    if (conversation === this.#conversation) byId("text").value = text;
  }

  async #submit() {
    const conversation = this.#conversation;
    const [text, files] = [byId("text").value, this.#files.get(conversation) ?? []];
    if (!text.trim() && !files.length) return;
    this.#write(conversation, "");
    this.#files.delete(conversation);
    try {
      await this.send(text, files);
    } catch (error) {
      this.#write(conversation, [text, draftOf(conversation, "message")].filter(Boolean).join("\n"));
      this.#attach(conversation, files);
      throw error;
    }
  }

  /** One at a time and in order, so that two quick messages begin one conversation. */
  async send(text, files = []) {
    const conversation = this.#conversation;
    const isChosen = this.#chosen === conversation;
    const sent = this.#sending.then(() => conversation && this.#check(conversation, isChosen)).then(() => this.#post(conversation, text, files));
    this.#sending = sent.catch(() => {});
    this.#sendingCount += 1;
    try {
      const id = await sent;
      if (isChosen) this.#chosen = null;
      if (this.#sendingCount === 1 && !conversation) setDraft(null, "id", null);
      this.onSent(conversation, id);
    } finally {
      this.#sendingCount -= 1;
    }
  }

  /** The page may be behind. A message would also begin an erased conversation anew. */
  async #check(conversation, isChosen) {
    const summary = await summaryOf(conversation);
    if (!summary) throw new Error("This conversation was deleted.");
    if (!isChosen && this.#isForStaff(summary)) throw new Error("Nothing was sent. A person is to answer now, and this box writes as the customer.");
  }

  /** A message that may have arrived keeps its id until that is known, so sending it again starts no second turn. */
  async #post(conversation, text, files) {
    const target = conversation ?? draftOf(null, "id") ?? (await api("conversations", "POST")).id;
    if (!conversation) setDraft(null, "id", target);
    const content = JSON.stringify([text, files.map((file) => [file.name, file.size])]);
    const earlier = JSON.parse(draftOf(conversation, "unconfirmed"));
    const id = earlier?.content === content ? earlier.id : newId();
    setDraft(conversation, "unconfirmed", JSON.stringify({ id, content }));
    const attachments = await Promise.all(files.map(read));
    await api(`${conversationPath(target)}/messages`, "POST", { id, text, attachments, wait: false });
    setDraft(conversation, "unconfirmed", null);
    return target;
  }
}
