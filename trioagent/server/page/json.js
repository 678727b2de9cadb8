// JSON with exact numbers. JavaScript rounds each number to 16 or 17 digits, which would turn one
// account into another, so a number that would not be written back as it came keeps its text.

// Python refuses to read a longer integer.
const MOST_DIGITS = 4300;

/** Older browsers give a parser's reviver no access to a number's text. */
export const canBeExact = typeof JSON.rawJSON === "function";

class Exact {
  constructor(text) {
    this.text = text;
  }
  valueOf() {
    return Number(this.text);
  }
  toString() {
    return this.text;
  }
  toJSON() {
    return JSON.rawJSON(this.text);
  }
}

/** Parse JSON so that `JSON.stringify` gives each number back digit for digit. */
export const parse = (text) =>
  JSON.parse(text, (_, value, { source }) =>
    typeof value === "number" && String(value) !== source ? new Exact(source) : value);

/** Return the value that a typed answer stands for: JSON if that arrives unchanged, or else the text. */
export function valueOfTyped(text) {
  let value;
  try {
    value = parse(text);
  } catch {
    return text;
  }
  // By itself, 1.10 may be a version and 12e3 a code, so the very spelling has to survive.
  if (value instanceof Exact && !/^-?[1-9]\d*$|^-?\d{1,15}\.0$/.test(value.text)) return text;
  return survives(value) ? value : text;
}

export function kindOf(value) {
  if (typeof value === "string") return "text";
  return typeof value === "number" || value instanceof Exact ? "a number" : "JSON";
}

/** Whether the server, which has integers of any size and doubles, can hold each number in a value. */
function survives(value) {
  if (!(value instanceof Exact)) return typeof value !== "object" || Object.values(value ?? {}).every(survives);
  if (/^-?\d+$/.test(value.text)) return value.text.length <= MOST_DIGITS;
  return Number.isFinite(+value) && digitsOf(value.text) === digitsOf(String(+value));
}

const digitsOf = (number) => number.replace(/e.*|\D/gi, "").replace(/^0+|0+$/g, "");
