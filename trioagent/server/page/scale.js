// Where a moment lies across the timeline, in percent. A rest takes a fixed width, however long.

const REST_WIDTH = 9;
const ALL_RESTS_WIDTH = 36;
const SHORTEST_REST = 0.02;
const TICK_SPACING = 18;

/** `spans` are those in which something happened, each with `from` and `to`. */
export function scaleOf(spans) {
  const busy = [];
  for (const { from, to } of spans.toSorted((one, other) => one.from - other.from)) {
    const last = busy.at(-1);
    if (last && from <= last.to + SHORTEST_REST) last.to = Math.max(last.to, to);
    else busy.push({ from, to });
  }
  const seconds = busy.reduce((sum, { from, to }) => sum + to - from, 0);
  const restWidth = Math.min(REST_WIDTH, ALL_RESTS_WIDTH / (busy.length - 1));
  const perSecond = (100 - restWidth * (busy.length - 1)) / Math.max(seconds, 0.001);

  let before = 0;
  for (const [index, span] of busy.entries()) {
    Object.assign(span, { before, left: before * perSecond + index * restWidth });
    before += span.to - span.from;
  }
  const place = (time) => {
    const span = busy.findLast(({ from }) => from - SHORTEST_REST < time) ?? busy[0];
    return span.left + Math.max(0, Math.min(time, span.to) - span.from) * perSecond;
  };
  // What ends in a rest, as a wait does that an Abort cuts short, is drawn across that rest.
  const placeEnd = (time) => place(Math.max(time, busy.find(({ to }) => to >= time)?.from ?? time));
  const rests = busy.slice(1).map((span, index) => ({
    left: span.left - restWidth, width: restWidth, seconds: span.from - busy[index].to,
  }));

  const ticks = [];
  const step = roundUp(TICK_SPACING / perSecond);
  for (let at = 0; at < seconds; at += step) {
    const span = busy.findLast(({ before }) => before <= at);
    ticks.push({ seconds: at, left: span.left + (at - span.before) * perSecond });
  }
  return { place, placeEnd, rests, ticks, seconds };
}

function roundUp(seconds) {
  const unit = seconds > 3600 ? 3600 : seconds > 60 ? 60 : 1;
  const power = unit * 10 ** Math.floor(Math.log10(seconds / unit));
  return Math.max(0.001, [1, 2, 5, 10].find((times) => times * power >= seconds) * power);
}
