// Takes a config by drop, file picker or paste, and hands its bytes on.
import { byId, setText } from "./dom.js";

// `read` gets the file's part of a request, and resolves to an error message if there is one.
export function acceptConfigs({ tools, max_file_bytes }, read) {
  let lastFile = null;

  async function send(blob) {
    let message;
    try {
      // One byte too many is enough for the reader to refuse it.
      const file_bytes = await base64(blob.slice(0, max_file_bytes + 1));
      message = await read({ file_name: blob.name, file_bytes, tool: byId("config-tool").value || null });
    } catch (error) {
      message = `${blob.name ?? "The text"} could not be read: ${error.message}`;
    }
    setText("config-error", message ?? "");
    if (!message) return;
    byId("config").open = true;
    byId("config-error").scrollIntoView({ block: "center" });
  }

  function sendFile(file) {
    if (!file) return;
    lastFile = file;
    byId("config-text").value = "";
    send(file);
  }

  byId("config-tool").append(...tools.map((tool) => new Option(tool)));
  byId("config-read").addEventListener("click", () => {
    const text = byId("config-text").value;
    send(text || !lastFile ? new Blob([text]) : lastFile);
  });
  byId("config-choose").addEventListener("click", () => byId("config-file").click());
  byId("config-file").addEventListener("change", ({ target }) => {
    sendFile(target.files[0]);
    // So that choosing the same file again, once edited, counts as a change.
    target.value = "";
  });
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("is-dragging", type === "dragover");
      if (type === "drop") sendFile(event.dataTransfer.files[0]);
    });
  }
}

async function base64(blob) {
  const bytes = new Uint8Array(await blob.arrayBuffer());
  return btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
}
