"""This package speaks the UI message stream of the Vercel AI SDK."""
