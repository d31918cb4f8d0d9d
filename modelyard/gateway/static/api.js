const dialog = document.querySelector("#key-dialog");
const keyButton = document.querySelector("#change-key");
const storedKey = () => sessionStorage.getItem("modelyard.key");

/** Tells this browser from others that share its key, for an arena's voter cap. */
export function voter() {
  if (!localStorage.getItem("modelyard.voter")) {
    localStorage.setItem("modelyard.voter", crypto.getRandomValues(new Uint32Array(4)).join("-"));
  }
  return localStorage.getItem("modelyard.voter");
}

/** Resolves to whether a key was given. */
function askForKey(refused) {
  keyButton.hidden = false;
  dialog.querySelector(".refused").hidden = !refused;
  if (!dialog.open) {
    dialog.returnValue = "";
    dialog.showModal();
  }
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "given"), { once: true });
  });
}

dialog.querySelector("form").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("modelyard.key", dialog.querySelector("input").value.trim());
  event.target.reset();
  dialog.close("given");
});
keyButton.hidden = !storedKey();
keyButton.addEventListener("click", async () => (await askForKey(false)) && location.reload());

async function send(path, body, signal) {
  const key = storedKey();
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
    signal,
  }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The gateway cannot be reached. Try again.");
  });
  if (response.ok) return response;
  if (response.status === 401 && (await askForKey(Boolean(key)))) return send(path, body, signal);
  const answer = await response.json().catch(() => null);
  throw new Error(answer?.error?.message ?? `The gateway answered ${response.status}.`);
}

export async function call(path, body, signal) {
  return (await send(path, body, signal)).json();
}

/** The chunks of a streamed completion. */
export async function* stream(path, body, signal) {
  const response = await send(path, { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (unfinished + read.value).split("\n\n");
    unfinished = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The reply broke off.");
}
