"""`OpenAIChat`, the client for the Chat Completions API."""
