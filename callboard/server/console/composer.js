// The box in which a message is written. Each conversation has its own draft and attachments.

import { api, conversationPath } from "./api.js";
import { byId, el, guarded, render } from "./dom.js";
import { draftOf, setDraft } from "./drafts.js";
import { icon } from "./icons.js";

const read = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    const kind = file.type.startsWith("image/") ? "image" : "file";
    reader.onload = () => resolve({ kind, url: reader.result, filename: file.name });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });

// Unlike `randomUUID`, this also works on a page that is served without TLS.
const newId = () => `turn_${[...crypto.getRandomValues(new Uint32Array(3))].map((part) => part.toString(36)).join("")}`;

export class Composer {
  /** Null for a new conversation. */
  #conversation = null;
  #files = new Map();
  #sending = Promise.resolve();
  #sendingCount = 0;

  /** `onSent` is given the conversation that was open, and the one that got the message. */
  constructor(onSent) {
    this.onSent = onSent;
    const [text, picker] = [byId("text"), byId("picker")];
    const submit = guarded((event) => (event.preventDefault(), this.#submit()));
    byId("composer").onsubmit = submit;
    text.onkeydown = (event) => void (event.key === "Enter" && !event.shiftKey && !event.isComposing && submit(event));
    text.oninput = () => setDraft(`message ${this.#conversation}`, text.value);
    text.onpaste = guarded((event) => this.#attach(this.#conversation, event.clipboardData.files));
    picker.onchange = guarded(() => (this.#attach(this.#conversation, picker.files), (picker.value = "")));
    byId("attach").onclick = () => picker.click();
    render(byId("attach"), icon("clip"));
  }

  get isSending() {
    return this.#sendingCount > 0;
  }

  open(conversation) {
    this.#conversation = conversation;
    byId("text").value = draftOf(`message ${conversation}`) ?? "";
  }

  draw() {
    const files = this.#files.get(this.#conversation) ?? [];
    const chip = (file) => {
      const onclick = () => this.#files.set(this.#conversation, files.filter((other) => other !== file));
      return el("button", { type: "button", class: "chip", "aria-label": `Remove ${file.name}`, onclick }, `${file.name} ×`);
    };
    render(byId("files"), files.map(chip));
  }

  #attach(conversation, files) {
    this.#files.set(conversation, [...(this.#files.get(conversation) ?? []), ...files]);
  }

  #write(conversation, text) {
    setDraft(`message ${conversation}`, text || null);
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
      this.#write(conversation, [text, draftOf(`message ${conversation}`)].filter(Boolean).join("\n"));
      this.#attach(conversation, files);
      throw error;
    }
  }

  /** One at a time and in order, so that two quick messages begin one conversation. */
  async send(text, files = []) {
    const conversation = this.#conversation;
    const sent = this.#sending.then(() => this.#post(conversation, text, files));
    this.#sending = sent.catch(() => {});
    this.#sendingCount += 1;
    try {
      const id = await sent;
      if (this.#sendingCount === 1 && !conversation) setDraft("new conversation", null);
      this.onSent(conversation, id);
    } finally {
      this.#sendingCount -= 1;
    }
  }

  /** A message that may have arrived keeps its id until that is known, so sending it again starts no second turn. */
  async #post(conversation, text, files) {
    const target = conversation ?? draftOf("new conversation") ?? (await api("conversations", "POST")).id;
    if (!conversation) setDraft("new conversation", target);
    const [name, content] = [`unconfirmed ${target}`, JSON.stringify([text, files.map((file) => [file.name, file.size])])];
    const earlier = JSON.parse(draftOf(name));
    const id = earlier?.content === content ? earlier.id : newId();
    setDraft(name, JSON.stringify({ id, content }));
    const attachments = await Promise.all(files.map(read));
    await api(`${conversationPath(target)}/messages`, "POST", { id, text, attachments, wait: false });
    setDraft(name, null);
    return target;
  }
}
