// Requests to the server. The token is stored only in this module, so a reload asks for it again.

const MAX_POST_RETRIES = 5;

let token = "";

function askForToken() {
  const [dialog, input, label] = ["login", "token", "token-name"].map((id) => document.getElementById(id));
  label.textContent = token ? "That token is wrong. Try again:" : "This server needs its token:";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      token = input.validity.valid ? input.value.trim() : "";
      input.value = "";
      resolve();
    }, { once: true });
  });
}

/**
 * GET `path`, or POST the `fields` that are not null, and return the response.
 * Asks for the token on a 401, retries a 503, and throws any other error with its `status`.
 */
export async function sendRequest(path, fields, onRetry) {
  const body = fields && new FormData();
  for (const [name, value] of Object.entries(fields ?? {})) if (value !== null) body.append(name, value);
  for (let retryCount = 0; ; ) {
    const headers = token ? { Authorization: `Bearer ${token}` } : {};
    const response = await fetch(path, { method: body ? "POST" : "GET", body, headers }).catch(() => {
      throw new Error("the server cannot be reached");
    });
    if (response.ok) return response;
    const { detail = `the server returned ${response.status}` } = await response.json().catch(() => ({}));
    if (response.status === 401) {
      await askForToken();
    } else if (response.status === 503 && (!body || retryCount++ < MAX_POST_RETRIES)) {
      onRetry?.(detail);
      await new Promise((resolve) => setTimeout(resolve, 1000 * (response.headers.get("Retry-After") ?? 1)));
    } else {
      throw Object.assign(new Error(detail), { status: response.status });
    }
  }
}
