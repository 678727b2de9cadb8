import { Chat } from '@ai-sdk/react';
import { DefaultChatTransport } from 'ai';

export async function openChat({ api, id, headers, onError, onFinish, ...options }) {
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

  const chat = new Chat({
    id,
    messages: (await ask('GET', 'messages')).messages,
    transport: new DefaultChatTransport({ api, headers, prepareSendMessagesRequest }),
    sendAutomaticallyWhen: ({ messages }) => hasAnswersToSend(messages.at(-1).parts),
    onError(error) {
      reattachSoon();
      onError?.(error);
    },
    onFinish(ending) {
      if (ending.isAbort) clearTimeout(timer);
      else reattachSoon();
      onFinish?.(ending);
    },
    ...options,
  });

  async function stop() {
    await ask('POST', 'stop');
    if (isIdle()) await chat.resumeStream(); // No stream was open to tell of it.
  }
  return { chat, stop };
}

const isClientCall = part => part.providerExecuted === false;
const isNewAnswer = part =>
  part.state === 'approval-responded' || (isClientCall(part) && part.state.startsWith('output-'));

// An approval is sent at once, and the outputs of the client's own tools once it has them all.
const hasAnswersToSend = parts =>
  parts.some(part => part.state === 'approval-responded') ||
  (parts.some(isClientCall) && parts.filter(isClientCall).every(isNewAnswer));

// The server has the history, so only the end of it is sent.
function prepareSendMessagesRequest({ id, messages, trigger, messageId, body }) {
  const needed = messages
    .filter((message, at) => at >= messages.length - 2 || message.id === messageId)
    .map(message => (message.role === 'user' ? message : withAnswersOnly(message)));
  return { body: { ...body, id, trigger, messageId, messages: needed } };
}

const withAnswersOnly = message => ({
  ...message,
  parts: message.parts.filter(part => part.type === 'step-start' || isNewAnswer(part)),
});
