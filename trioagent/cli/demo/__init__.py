"""These modules are `trioagent demo` and the scripted agents that it runs."""
