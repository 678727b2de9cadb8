"""What users declare: agents, their composition, hooks, output types and compaction.

These are descriptions, and hold no state. `engine` is what carries them out.
"""
