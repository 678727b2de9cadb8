"""The store protocol and its implementations. They hold no rules about runs."""
