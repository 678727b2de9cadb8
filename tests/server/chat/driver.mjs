// Evaluates each line of its input as the body of an async function, and prints what that returns.
// The client code of the docs is beside this file, in a folder that has the npm packages.

import { createInterface } from 'node:readline';
import * as ai from 'ai';
import { Chat } from '@ai-sdk/react';
import { HttpAgent } from '@ag-ui/client';
import { openChat } from './chat.js';
import { TrioAgent } from './agent.js';

// The clients warn of what they do not understand, and go on.
const warnings = [];
console.warn = (...words) => warnings.push(words.join(' '));
console.error = () => {};

async function until(isSo) {
  for (const began = Date.now(); !isSo(); await new Promise(wake => setTimeout(wake, 5))) {
    if (Date.now() - began > 60_000) throw new Error(`this never came true: ${isSo}`);
  }
}

const stored = new Map();
const localStorage = { getItem: key => stored.get(key), setItem: (key, it) => stored.set(key, it) };
Object.defineProperty(globalThis, 'localStorage', { value: localStorage });

Object.assign(globalThis, { ai, Chat, HttpAgent, openChat, TrioAgent, until });
const AsyncFunction = until.constructor;

for await (const line of createInterface({ input: process.stdin })) {
  let reply;
  try {
    reply = { value: await AsyncFunction(JSON.parse(line))() };
  } catch (error) {
    reply = { error: String(error.stack ?? error) };
  }
  console.log(JSON.stringify({ ...reply, warnings: warnings.splice(0) }));
}
process.exit();
