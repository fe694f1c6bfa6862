// HTTP requests. URLs are relative, so the page works under any mount prefix.
// The token is sent in a header: a cookie would also be sent to every other port of this host.

const TOKEN_STORAGE_KEY = `imgindex token for ${location.pathname}`;
const MAX_ATTEMPTS = 4; // of a request that gets a 503

/** Store `token` if the server accepts it, and return whether it did. Throws if the server cannot be asked. */
export async function storeValidToken(token) {
  try {
    await sendRequest("api/status", {}, { token });
  } catch (error) {
    if (error.status === 401) return false;
    throw error;
  }
  localStorage.setItem(TOKEN_STORAGE_KEY, token);
  return true;
}

/**
 * Return the response for `path`, with the query `parameters`. A `body`, or an object `json`, makes it a POST.
 * `token` defaults to the stored one, and `signal` aborts. For an HTTP error, throws an Error with a `status`.
 */
export async function sendRequest(
  path, parameters = {}, { body, json, signal, token = localStorage.getItem(TOKEN_STORAGE_KEY) } = {},
) {
  const url = new URL(path, location.href);
  for (const [name, value] of Object.entries(parameters)) {
    if (value != null) url.searchParams.set(name, value);
  }
  if (json) body = new Blob([JSON.stringify(json)], { type: "application/json" });
  const headers = token ? { Authorization: `Bearer ${token.replace(/[^!-~]/g, "")}` } : {};
  for (let attempt = 1; ; attempt++) {
    const response = await fetch(url, { method: body ? "POST" : "GET", headers, body, signal }).catch((error) => {
      throw error.name === "AbortError" ? error : new Error("the server is not responding");
    });
    if (response.ok) return response;
    const retrySeconds = response.status === 503 && Number(response.headers.get("Retry-After"));
    if (!retrySeconds || attempt === MAX_ATTEMPTS) {
      const errorBody = await response.json().catch(() => ({}));
      const error = new Error(errorBody.detail ?? `the server responded with status ${response.status}`);
      throw Object.assign(error, { status: response.status });
    }
    await new Promise((resolve) => setTimeout(resolve, 1000 * retrySeconds));
  }
}

/** Return the parsed JSON `text`. An integer that a number would round, such as a 64-bit id, stays as raw JSON. */
export const parseJson = (text) => JSON.parse(text, (_, value, context) =>
  context && Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(context.source) : value);

/** Return the parsed JSON body of `sendRequest(...requestArguments)`. */
export const fetchJson = async (...requestArguments) =>
  parseJson(await (await sendRequest(...requestArguments)).text());

/** Yield each parsed line of the JSON Lines body of `sendRequest(...requestArguments)`, as it arrives. */
export async function* streamJsonLines(...requestArguments) {
  const reader = (await sendRequest(...requestArguments)).body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = chunk.value.split("\n");
    lines[0] = partialLine + lines[0];
    partialLine = lines.pop();
    for (const line of lines) yield parseJson(line);
  }
}

/** Return the API path of the image `imageId`. */
export const makeImagePath = (imageId) => `api/images/${encodeURIComponent(imageId)}`;
