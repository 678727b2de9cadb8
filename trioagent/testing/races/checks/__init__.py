"""The rules by which a play, or a store, is judged.

They share no logic with the runtime: they use its public types, the stored events and the kit's own
facts. A rule that called the runtime's code would repeat the runtime's mistakes and pass them.
"""
