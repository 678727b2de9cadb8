import { Chat } from '@ai-sdk/react';
import { DefaultChatTransport } from 'ai';

export async function openChat({ api, id, headers, onError, onFinish, onToolCall, ...options }) {
  async function ask(method, route) {
    const response = await fetch(`${api}/${encodeURIComponent(id)}/${route}`, { method, headers });
    if (!response.ok) throw new Error(await response.text());
    return response.json();
  }

  // A turn that still reads as running once its stream has ended has lost its server.
  let timer;
  const isIdle = () => chat.status === 'ready' || chat.status === 'error';
  function reattachSoon() {
    clearTimeout(timer);
    timer = setTimeout(() => {
      if (isIdle() && chat.lastMessage?.metadata?.status === 'running') chat.resumeStream();
    }, 1000);
  }

  // A regenerate names the answer that was seen, so that a repeat of it takes back no other.
  const seen = new Map();
  function note(messages) {
    messages.forEach((message, at) => isAtRest(message) && seen.set(messages[at - 1]?.id, message.id));
    // Another device may regenerate a turn that is over, and its calls are then that device's.
    if (onToolCall && isOver(messages.at(-1))) forget(messages.at(-2)?.id);
    return messages;
  }

  // The server has the history, so only the end of it is sent.
  function prepareSendMessagesRequest({ messages, trigger, messageId, body }) {
    if (onToolCall && messages.at(-1).role === 'user') remember(messages.at(-1).id);
    const replaces = seen.get(messages.at(-1).id) ?? '';
    const needed = messages
      .filter((message, at) => at >= messages.length - 2 || message.id === messageId)
      .map(message => (message.role === 'user' ? message : withAnswersOnly(message)));
    return { body: { ...body, id, trigger, messageId, replaces, messages: needed } };
  }

  // Each stream of a turn has the calls that are open. So that a call is made only once, it is left
  // to the browser that sent the turn's message, and that browser remembers having begun it.
  const outputs = new Map();
  function callOnce({ toolCall }) {
    const { toolName, toolCallId } = toolCall;
    if (outputs.get(toolCallId)) return void addToolOutput(outputs.get(toolCallId));
    if (outputs.has(toolCallId)) return;
    outputs.set(toolCallId, null);
    const sent = chat.messages.findLast(message => message.role === 'user');
    if (!remembered().includes(sent?.id) || remembered().includes(toolCallId)) {
      return onError?.(new Error(`Another page may have begun ${toolName}: give its output, or stop.`));
    }
    remember(toolCallId);
    return onToolCall({ toolCall });
  }

  let request;
  const chat = new Chat({
    id,
    messages: note((await ask('GET', 'messages')).messages),
    transport: new DefaultChatTransport({
      api,
      headers,
      prepareSendMessagesRequest,
      fetch: (url, init) => (init.method === 'POST' ? (request = fetch(url, init)) : fetch(url, init)),
    }),
    sendAutomaticallyWhen: ({ messages }) => hasAnswersToSend(messages.at(-1).parts),
    onToolCall: onToolCall && callOnce,
    onError(error) {
      reattachSoon();
      onError?.(error);
    },
    onFinish(ending) {
      note(ending.messages);
      if (ending.isAbort) clearTimeout(timer);
      else reattachSoon();
      onFinish?.(ending);
    },
    ...options,
  });
  const { addToolOutput } = chat;
  chat.addToolOutput = output => {
    outputs.set(output.toolCallId, output);
    return addToolOutput(output);
  };

  async function stop() {
    await request?.catch(() => {}); // A stop that overtook its message would find nothing to stop.
    await ask('POST', 'stop');
    if (isIdle()) await chat.resumeStream(); // No stream was open to tell of it.
  }

  // A turn at rest has come whole, and a replay of it would undo a quick click on Approve.
  const last = chat.lastMessage;
  return { chat, stop, resume: !isAtRest(last) || last.parts.some(isClientCall) };
}

// The ids of the messages that this browser has sent, and of the calls that it has begun.
const remembered = () => JSON.parse(localStorage.getItem('trioagent-ids') ?? '[]');
const save = ids => localStorage.setItem('trioagent-ids', JSON.stringify(ids.slice(-1000)));
const remember = id => save([...remembered(), id]);
const forget = id => save(remembered().filter(each => each !== id));

const isOver = message => ['completed', 'aborted'].includes(message?.metadata?.status);
const isAtRest = message => isOver(message) || message?.metadata?.status === 'waiting';
const isClientCall = part => part.providerExecuted === false;
const isNewAnswer = part =>
  part.state === 'approval-responded' || (isClientCall(part) && part.state.startsWith('output-'));

// An approval is sent at once, and the outputs of the client's own tools once it has them all.
const hasAnswersToSend = parts =>
  parts.some(part => part.state === 'approval-responded') ||
  (parts.some(isClientCall) && parts.filter(isClientCall).every(isNewAnswer));

const withAnswersOnly = message => ({
  ...message,
  parts: message.parts.filter(part => part.type === 'step-start' || isNewAnswer(part)),
});
