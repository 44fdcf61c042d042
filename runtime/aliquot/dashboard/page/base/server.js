// Requests to the dashboard's server.

import { token } from "./route.js";

const GIVE_UP_MS = 10_000;

export class Refusal extends Error {
  constructor(status, text) {
    super(text);
    this.status = status;
  }
}

export async function get(path) {
  const headers = { Authorization: `Bearer ${encodeURI(token())}` };
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(GIVE_UP_MS) });
  if (!response.ok) throw new Refusal(response.status, await response.text());
  return response.json();
}
