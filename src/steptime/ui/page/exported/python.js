// The web worker: loads Pyodide and steptime from this site, then answers each request.
import { loadPyodide } from "./pyodide.mjs";

const plainFetch = fetch;
const reportFailure = (error) => postMessage({ failure: String(error.message ?? error).trim().split("\n").at(-1) });

async function download(resource, options) {
  const name = String(resource).split("/").at(-1);
  const response = await plainFetch(resource, options).catch(() => null);
  if (response?.ok) return response;
  const error = new Error(`${name} could not be downloaded${response ? ` (HTTP ${response.status})` : ""}`);
  // Pyodide logs some failed downloads and then waits for ever.
  reportFailure(error);
  throw error;
}

// Pyodide fetches its own files and reports no progress, so every fetch here counts its bytes.
function countDownloads(totalBytes) {
  const megabytes = (bytes) => Math.round(bytes / 1e6);
  let bytes = 0;
  const count = (chunk, stream) => {
    bytes += chunk.length;
    const progress = `Downloading Python: ${megabytes(bytes)} of ${megabytes(totalBytes)} MB.`;
    postMessage(bytes < totalBytes ? { progress, share: bytes / totalBytes } : { progress: "Starting Python." });
    stream.enqueue(chunk);
  };
  self.fetch = async (resource, options) => {
    const response = await download(resource, options);
    return new Response(response.body.pipeThrough(new TransformStream({ transform: count })), response);
  };
}

// Pyodide only warns if its WebAssembly cannot be compiled, and never finishes loading.
function reportCompileFailures() {
  const instantiate = WebAssembly.instantiateStreaming;
  WebAssembly.instantiateStreaming = (...inputs) => {
    const instance = instantiate(...inputs);
    instance.catch(reportFailure);
    return instance;
  };
}

try {
  const sizes = await (await download("sizes.json")).json();
  countDownloads(Object.values(sizes).reduce((sum, size) => sum + size));
  reportCompileFailures();
  const [python, packages] = await Promise.all([
    loadPyodide(),
    fetch("packages.zip").then((response) => response.arrayBuffer()),
  ]);
  postMessage({ progress: "Starting steptime. This takes a few seconds." });
  python.unpackArchive(packages, "zip", { extractDir: python.runPython("import site; site.getsitepackages()[0]") });
  const { respond } = python.pyimport("steptime.ui.respond");
  onmessage = ({ data }) => postMessage({ reply: respond(data) });
  postMessage({ isReady: true });
} catch (error) {
  reportFailure(error);
}
