// Making sure that a press means the control that the person was looking at.
//
// A control that spends or gives up something has `data-guard`, whose value says what it would act
// on. It takes no press until it has shown that value, in one place, for a moment. So nothing that
// has just appeared, changed or slid under the pointer can be pressed.

const SETTLE = 600;
// A control that has come to lie where another was just pressed waits longer.
const SETTLE_UNDER_POINTER = 1500;
const POINTER_SLACK = 8;
const TICK = 100;

// By control: its `subject` and when that was first `shown`, its `place` and `layout`, when it last
// `changed`, and since when it has been `armed`.
let controls = new WeakMap();
let lastPress = null;
let pointerDownAt = 0;

/** Note where the guarded controls are now. Call it after each change of the page. */
export function checkGuards() {
  document.querySelectorAll("[data-guard]").forEach(check);
}

function check(control) {
  const now = performance.now();
  const box = control.getBoundingClientRect();
  const [subject, place, layout] = [control.dataset.guard, pointOf(box.x, box.y), layoutOf(control, box)];
  let state = controls.get(control);
  if (state?.subject !== subject || !control.checkVisibility()) state = { subject, shown: now };
  // A control that has moved while the layout has not was scrolled, which is the person's own doing.
  if (state.place !== place && state.layout !== layout) Object.assign(state, { changed: now, armed: null });
  controls.set(control, Object.assign(state, { place, layout }));
  const isUnderPointer = lastPress && lastPress.control !== control && contains(box, lastPress);
  if (now - state.changed >= (isUnderPointer ? SETTLE_UNDER_POINTER : SETTLE)) state.armed ??= now;
  const waits = state.armed === null ? "true" : null;
  if (control.ariaDisabled !== waits) control.ariaDisabled = waits;
  return state;
}

const pointOf = (x, y) => `${Math.round(x)} ${Math.round(y)}`;

/** Where a control would be if its pane were not scrolled, and how far that can scroll. */
function layoutOf(control, { x, y }) {
  const { scrollTop = 0, scrollHeight, clientHeight } = control.closest("#questions, #inspector") ?? {};
  return `${pointOf(x, y + scrollTop)} ${scrollHeight} ${clientHeight}`;
}

const contains = ({ left, right, top, bottom }, { x, y }) => left <= x && x <= right && top <= y && y <= bottom;

function refuse(event) {
  event.preventDefault();
  event.stopImmediatePropagation();
}

addEventListener("pointerdown", (event) => (pointerDownAt = event.timeStamp), true);

addEventListener("pointermove", ({ x, y }) => {
  if (lastPress && Math.hypot(x - lastPress.x, y - lastPress.y) > POINTER_SLACK) lastPress = null;
}, true);

addEventListener("click", (event) => {
  const control = event.target.closest("[data-guard]");
  if (!control) return;
  // The times are those of the input itself, which a busy page may handle much later.
  const { armed, shown } = check(control);
  if (event.detail === 0) {
    // A key goes to the control that has the focus, wherever that has moved. A form is new with each
    // question, so whoever presses Enter after typing in it means this one.
    const { form, type, value } = document.activeElement;
    const hasTyped = form && form === control.form && type !== "submit" && value;
    if (!hasTyped && event.timeStamp - shown < SETTLE) refuse(event);
  } else if (event.detail > 1 || armed === null || pointerDownAt < armed) {
    refuse(event);
  } else {
    lastPress = { control, x: event.x, y: event.y };
  }
}, true);

// A key that is held down would go on to press whatever gets the focus next.
addEventListener("keydown", (event) => {
  const presses = event.key === "Enter" ? !event.shiftKey : event.key === " " && event.target.matches("button");
  if (event.repeat && presses) refuse(event);
}, true);

// What has changed in a hidden tab, or behind a dialog, has not been seen.
for (const type of ["visibilitychange", "close"]) {
  document.addEventListener(type, () => {
    controls = new WeakMap();
    checkGuards();
  }, true);
}

setInterval(() => document.hidden || checkGuards(), TICK);
