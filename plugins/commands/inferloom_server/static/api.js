// Paths are relative, so that the page also works under a proxy's prefix.

let key = "";

export function useKey(given) {
  key = given;
}

async function request(path, body, signal) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const posted = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(path, { headers, signal, ...posted }).catch((error) => {
    throw signal?.aborted ? error : new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  const message = refusal?.error?.message ?? `The server answered with ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function call(path, body, signal) {
  return (await request(path, body, signal)).json();
}

export async function* events(path, body, signal) {
  const response = await request(path, { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unfinished + piece.value).split("\n\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith(":")) continue; // a keep-alive
      const data = line.slice("data: ".length);
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection was lost before the answer ended.");
}
