// The page: the messages, an approval's buttons, and a form with Send and Stop.
import { useChat } from '@ai-sdk/react';
import { isToolUIPart } from 'ai';
import { useState } from 'react';
import { createRoot } from 'react-dom/client';

import { openChat } from './chat.js';

const { chat, stop, resume } = await openChat({ api: '/agent/ai-sdk', id: 'demo' });

function Conversation() {
  const { messages, status, error, sendMessage, addToolApprovalResponse } = useChat({
    chat,
    resume,
  });
  const [draft, setDraft] = useState('');
  const [stopFailed, setStopFailed] = useState(false);
  const turn = messages.at(-1)?.metadata?.status;
  const isCutOff = turn === 'running' && status !== 'streaming';
  const isBusy = ['submitted', 'streaming'].includes(status) || isCutOff || turn === 'waiting';

  function send(event) {
    event.preventDefault();
    sendMessage({ text: draft });
    setDraft('');
  }

  function pressStop() {
    setStopFailed(false);
    stop().catch(() => setStopFailed(true));
  }

  return (
    <>
      {messages.map(({ id, role, parts, metadata }) => (
        <article key={id} className={role}>
          {parts.map((part, at) => <Part key={at} part={part} answer={addToolApprovalResponse} />)}
          {metadata?.status === 'aborted' && <small>Stopped</small>}
          {metadata?.status === 'detached' && <small>Paused</small>}
        </article>
      ))}
      <p role="status">{isCutOff ? 'Reconnecting…' : error?.message}</p>
      {isBusy && stopFailed && <p role="alert">The stop did not get through: press it again.</p>}
      <form onSubmit={send}>
        <input
          aria-label="Message"
          placeholder="Say “count”, or “refund my order”"
          value={draft}
          onChange={event => setDraft(event.target.value)}
        />
        <button disabled={isBusy || !draft.trim()}>Send</button>
        <button type="button" disabled={!isBusy} onClick={pressStop}>Stop</button>
      </form>
    </>
  );
}

function Part({ part, answer }) {
  if (part.type === 'text') return <p>{part.text}</p>;
  if (!isToolUIPart(part) || part.state !== 'approval-requested') return null;
  // `requestReason` has the exact arguments. In `part.input`, JavaScript has rounded long numbers.
  const { id, requestReason } = part.approval;
  return (
    <p>
      <code>{requestReason}</code>{' '}
      <button onClick={() => answer({ id, approved: true })}>Approve</button>{' '}
      <button onClick={() => answer({ id, approved: false })}>Decline</button>
    </p>
  );
}

createRoot(document.querySelector('main')).render(<Conversation />);
