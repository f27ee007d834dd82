export const getModelUrl = (name) =>
  new URL(`models/${name.split("/").map(encodeURIComponent).join("/")}`, location.href);

async function sendRequest(url, options) {
  const response = await fetch(url, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server is unreachable.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error ?? `The server responded with status ${response.status}.`);
}

function postJson(name, body, signal) {
  const headers = { "content-type": "application/json" };
  return sendRequest(getModelUrl(name), { method: "POST", headers, body: JSON.stringify(body), signal });
}

export const fetchJson = async (url, signal) => (await sendRequest(url, { signal })).json();

export async function predictWithWarnings(name, inputs, parameters, signal) {
  const response = await postJson(name, { inputs, parameters }, signal);
  return { result: await response.json(), warnings: JSON.parse(response.headers.get("x-rnnhub-warnings") ?? "[]") };
}

export const predict = async (...args) => (await predictWithWarnings(...args)).result;

/** Yields each server-sent event. */
export async function* streamEvents(name, inputs, parameters, signal) {
  const response = await postJson(name, { inputs, parameters, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const events = (buffer + chunk.value).split("\n\n");
    buffer = events.pop();
    for (const text of events) {
      signal.throwIfAborted();
      const event = JSON.parse(text.slice("data:".length));
      if (event.error) throw new Error(event.error);
      yield event;
    }
  }
}
