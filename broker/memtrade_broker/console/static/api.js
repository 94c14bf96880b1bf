// Calls to the broker's public API.

import { savedToken } from "./session.js";

const DEADLINE_MS = 30_000;
const DOWNLOAD_DEADLINE_MS = 300_000;
const UNREACHABLE = "The broker does not answer.";

export class ApiError extends Error {
  /** A status of 0 means that there was no answer. */
  constructor(status, code, detail) {
    super(detail.charAt(0).toUpperCase() + detail.slice(1).replace(/\.?$/, "."));
    this.status = status;
    this.code = code;
  }
}

/** Fires `refused` when the saved token stops working. */
export const tokenEvents = new EventTarget();

async function call(method, path, { query, body, key, token = savedToken(), asFile } = {}) {
  // A view may still be loading when its user signs out.
  if (!token) throw new ApiError(401, "no_token", "sign in first");
  const given = Object.entries(query ?? {}).flatMap(([name, values]) =>
    [values ?? []].flat().map((value) => [name, value]),
  );
  const url = `v1${path}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
  const headers = { Authorization: `Bearer ${token}` };
  if (body) headers["Content-Type"] = "application/json";
  if (key) headers["Idempotency-Key"] = key;
  let response;
  try {
    response = await fetch(url, {
      method,
      headers,
      body: body && JSON.stringify(body),
      cache: "no-store",
      redirect: "error",
      signal: AbortSignal.timeout(asFile ? DOWNLOAD_DEADLINE_MS : DEADLINE_MS),
    });
    if (response.ok) return await (asFile ? response.blob() : response.json());
  } catch {
    throw new ApiError(0, "unreachable", UNREACHABLE);
  }
  // A proxy's error page is not JSON.
  const problem = await response.json().catch(() => null);
  const detail = String(problem?.detail ?? `the broker's address answered ${response.status}`);
  if (response.status === 401 && token === savedToken()) {
    tokenEvents.dispatchEvent(new Event("refused"));
  }
  throw new ApiError(response.status, problem?.code, detail);
}

export const get = (path, query) => call("GET", path, { query });
export const identify = (token) => call("GET", "/token", { token });
export const quote = (body) => call("POST", "/quotes", { body });

/** A change. Sending it again with the same key does not repeat it. */
export const send = (method, path, body, key) => call(method, path, { body, key });

export function newIdempotencyKey() {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return [...bytes].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** A plain link could not carry the token. */
export async function download(path, query, fileName) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await call("GET", path, { query, asFile: true }));
  link.download = fileName;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), DEADLINE_MS);
}
