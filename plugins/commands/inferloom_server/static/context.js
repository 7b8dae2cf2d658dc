// A conversation as messages, less the oldest turns where the model's context has no room for them.

import { call } from "./api.js";

const MOST_RESERVED_TOKENS = 1024;
// Dropping more than is needed lets the next few turns start alike, and so share the cache.
const SHARE_AFTER_DROPPING = 0.75;

function messagesOf({ question, results, answer, thought, calls }, isAnswered) {
  const asked = results?.map(({ id, text }) => ({ role: "tool", tool_call_id: id, content: text }));
  const reply = {
    role: "assistant",
    content: answer,
    reasoning_content: thought || undefined,
    tool_calls: calls.length
      ? calls.map(({ id, ...called }) => ({ id, type: "function", function: called }))
      : undefined,
  };
  return [...(asked ?? [{ role: "user", content: question }]), ...(isAnswered ? [reply] : [])];
}

async function countTokens(body, signal) {
  const { prompt } = await call("apply-template", body, signal);
  const asked = { model: body.model, content: prompt, parse_special: true };
  return (await call("tokenize", asked, signal)).tokens.length + 1; // perhaps a start token
}

// `turns` end with the one to answer, and its `dropped` says how many of them are left out.
export async function fittedChat(model, system, turns, fields, signal) {
  const context = model.meta.n_ctx;
  const reserved = Math.min(fields.max_tokens ?? MOST_RESERVED_TOKENS, context / 4);
  const [turn, previous] = [turns.at(-1), turns.at(-2)];
  // A call's results cannot open a conversation.
  const starts = [...turns.keys()].filter((index) => !turns[index].results);
  let dropped = previous?.model === turn.model ? (previous.dropped ?? 0) : 0;
  let room = context - reserved;
  for (;;) {
    dropped = starts.find((index) => index >= dropped) ?? starts.at(-1) ?? 0;
    const messages = [
      ...(system ? [{ role: "system", content: system }] : []),
      ...turns.slice(dropped).flatMap((each) => messagesOf(each, each !== turn)),
    ];
    const count = await countTokens({ model: model.id, messages, tools: fields.tools }, signal);
    if (count <= room || dropped >= (starts.at(-1) ?? 0)) {
      if (count >= context) {
        throw new Error(`This message makes ${count} tokens, and the model takes ${context}.`);
      }
      turn.dropped = dropped;
      const limit = fields.max_tokens && Math.min(fields.max_tokens, context - count);
      return { ...fields, messages, max_tokens: limit };
    }
    room = SHARE_AFTER_DROPPING * (context - reserved);
    dropped += Math.max(1, Math.floor(((turns.length - dropped) * (1 - room / count)) / 2));
  }
}
