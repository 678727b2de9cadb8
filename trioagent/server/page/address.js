// What the URL's fragment names: a `session` of a `user`, and in it perhaps the chosen `run`.
// A `run` by itself is enough, since its record names the other two.

export function readAddress() {
  const { session, user = "default", run } = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  return { session, user, run };
}

export const addressOf = ({ session_id, user }, run) =>
  `#${new URLSearchParams({ session: session_id, user, ...(run && { run }) })}`;
