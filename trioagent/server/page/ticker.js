// A worker, since the timers of a background tab may fire only once a minute.

setInterval(() => postMessage(null), 1000);
