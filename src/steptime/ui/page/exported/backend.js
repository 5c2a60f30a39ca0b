// Asks steptime in a web worker, so that the page stays responsive while Python runs.
export const whereItRuns = "It runs in your browser, and nothing that you enter is sent anywhere.";

const TIME_LIMIT_S = 60;
const failure = (message) => ({ error: { message } });
let worker, onProgress, onReply;
// Resolves to nothing once Python is up, or else to the reply that every request then gets.
let loaded;
let queue = Promise.resolve();

export function start(showProgress) {
  onProgress = showProgress;
  loaded = new Promise((resolve) => {
    const fail = (cause) => {
      worker.terminate();
      resolve(failure(`steptime could not start in this browser: ${cause}. Reload the page to try again.`));
    };
    worker = new Worker("python.js", { type: "module" });
    worker.onerror = (event) => fail(event.message ?? "its scripts did not load");
    worker.onmessage = ({ data }) => {
      if (data.progress) onProgress(data.progress, data.share);
      else if (data.failure) fail(data.failure);
      else if (data.isReady) resolve();
      else onReply(JSON.parse(data.reply));
    };
  });
}

export function ask(request) {
  queue = queue.then(async () => {
    if (!loaded) start(onProgress);
    return (await loaded) ?? send(request);
  });
  return queue;
}

function send(request) {
  return new Promise((resolve) => {
    const timer = setTimeout(() => {
      // Python cannot be interrupted, so the next request starts a new one.
      worker.terminate();
      loaded = null;
      resolve(failure(`this case takes over ${TIME_LIMIT_S} seconds; make it smaller, or use \`steptime predict\``));
    }, 1000 * TIME_LIMIT_S);
    onReply = (reply) => {
      clearTimeout(timer);
      resolve(reply);
    };
    worker.postMessage(JSON.stringify(request));
  });
}
