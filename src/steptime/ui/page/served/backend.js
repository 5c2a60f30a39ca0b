// Asks the server that `steptime ui` runs.
export const whereItRuns = "Nothing that you enter leaves this computer.";

// The server started before the page did.
export function start() {}

export async function ask(request) {
  try {
    const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(request) };
    return await (await fetch(request.ask === "answer" ? "answer" : "extras", options)).json();
  } catch {
    return { error: { message: "steptime does not answer. Run `steptime ui` again, then reload this page." } };
  }
}
