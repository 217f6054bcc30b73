// The box in which a message is written, with its attachments.

import { byId, el, guarded, icon } from "./dom.js";

const read = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    const kind = file.type.startsWith("image/") ? "image" : "file";
    reader.onload = () => resolve({ kind, url: reader.result, filename: file.name });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });

export function setUpComposer(send) {
  const [form, text, picker] = ["composer", "text", "picker"].map(byId);
  let files = [];

  function setFiles(next) {
    files = next;
    const chip = (file) => {
      const onclick = () => setFiles(files.filter((other) => other !== file));
      return el("button", { type: "button", class: "chip", "aria-label": `Remove ${file.name}`, onclick }, `${file.name} ×`);
    };
    byId("files").replaceChildren(...files.map(chip));
  }

  const submit = guarded(async (event) => {
    event.preventDefault();
    const [written, chosen] = [text.value, files];
    if (!written.trim() && !chosen.length) return;
    text.value = "";
    setFiles([]);
    try {
      await send(written, await Promise.all(chosen.map(read)));
    } catch (error) {
      text.value ||= written; // A refused message is not lost.
      setFiles([...chosen, ...files]);
      throw error;
    }
  });

  form.addEventListener("submit", submit);
  text.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) submit(event);
  });
  text.addEventListener("paste", (event) => setFiles([...files, ...event.clipboardData.files]));
  byId("attach").append(icon("clip"));
  byId("attach").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    setFiles([...files, ...picker.files]);
    picker.value = "";
  });
}
