const dialog = document.querySelector("#key-dialog");
const keyButton = document.querySelector("#change-key");
const KEY = "modelyard.key";
const BROKE_OFF = "The reply broke off.";
let declined = false;

/** Whether this browser has `admin` rights, and if it has, the address of the `dagster` UI. */
export const session = {};

/** Tells this browser from others that share its key, for an arena's voter cap. */
export function voter() {
  if (!localStorage.getItem("modelyard.voter")) {
    localStorage.setItem("modelyard.voter", crypto.getRandomValues(new Uint32Array(4)).join("-"));
  }
  return localStorage.getItem("modelyard.voter");
}

/** Resolves to "given", to "forgotten", or to "" if the dialog was cancelled. */
function askForKey(refused) {
  dialog.querySelector(".refused").hidden = !refused;
  dialog.querySelector(".forget").hidden = !sessionStorage.getItem(KEY);
  if (!dialog.open) {
    dialog.returnValue = "";
    dialog.showModal();
  }
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

dialog.querySelector("form").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY, dialog.querySelector("input").value.trim());
  event.target.reset();
  dialog.close("given");
});
dialog.querySelector(".cancel").addEventListener("click", () => dialog.close());
dialog.querySelector(".forget").addEventListener("click", () => {
  sessionStorage.removeItem(KEY);
  dialog.close("forgotten");
});
keyButton.addEventListener("click", async () => (await askForKey(false)) && location.reload());

async function send(path, body, signal, method = body ? "POST" : "GET") {
  const key = sessionStorage.getItem(KEY);
  const isForm = body instanceof FormData;
  const response = await fetch(path, {
    method,
    headers: {
      "X-Modelyard-Page": "1", // so that refreshing a view does not count against the key's limit
      ...(!isForm && { "Content-Type": "application/json" }),
      ...(key && { Authorization: `Bearer ${key}` }),
    },
    body: isForm ? body : body && JSON.stringify(body),
    signal,
  }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The gateway cannot be reached. Try again.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    keyButton.hidden = false;
    if (!declined && (await askForKey(Boolean(key)))) return send(path, body, signal, method);
    declined = true;
    throw new Error("This gateway needs a key. Press Key to give one.");
  }
  const answer = await response.json().catch(() => null);
  throw failure(answer?.error ?? { message: `The gateway answered ${response.status}.` });
}

/** Only an admin sees the details of a model's failure. */
function failure({ message, type }) {
  return new Error(type === "server_error" && !session.admin ? "The model could not answer. Try again." : message);
}

export async function openSession() {
  Object.assign(session, await call("api/v1/session"));
  keyButton.hidden = !session.has_keys;
}

export async function call(path, body, signal) {
  return (await send(path, body, signal)).json();
}

export async function download(path) {
  return (await send(path)).blob();
}

export async function remove(path) {
  return (await send(path, undefined, undefined, "DELETE")).json();
}

/** The chunks of a streamed completion. A hosted model's stream is the provider's own, and may end without [DONE]. */
export async function* stream(path, body, signal) {
  const response = await send(path, { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const [model, id] = ["model", "reply-id"].map((name) => response.headers.get(`x-modelyard-${name}`));
  let [unfinished, hasFinished] = ["", false];
  const next = () => reader.read().catch((error) => Promise.reject(error.name === "AbortError" ? error : new Error(BROKE_OFF)));
  for (let read = await next(); !read.done; read = await next()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw failure(chunk.error);
      hasFinished ||= chunk.choices.some((choice) => choice.finish_reason);
      yield { ...chunk, model, id: id ?? chunk.id };
    }
  }
  if (hasFinished) return;
  throw new Error(BROKE_OFF);
}
