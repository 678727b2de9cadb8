"""The limits that trioagent enforces. The reference lists them."""

MIB = 1024 * 1024

MAX_MESSAGE_SIZE = 32 * MIB  # Characters of text plus bytes of data, from a user or a model.
MAX_VALUE_SIZE = 16 * MIB  # One result or state value, as JSON.
MAX_UPDATE_SIZE = 1 * MIB  # One value that a tool emits, as JSON.
MAX_VALUE_DEPTH = 100
MAX_ERROR_LENGTH = 16_384  # Characters of an exception's text that are kept.
MAX_CALLS_PER_MESSAGE = 4096
MAX_NESTING_DEPTH = 32  # Of runs, and of the steps in one run.
STEPS_A_MODEL_CALL = 64  # Of `max_model_calls`, which alone would not end a loop of hooks.
MAX_NAME_LENGTH = 512  # Ids of runs and sessions; names of users, apps and agents.
MAX_IDLE_RECOVERIES = 3

# How many of the latest updates are kept, and how many bytes of them.
UPDATES_FOR_READERS = 1000, 8 * MIB  # Of one run.
UPDATES_FOR_THE_MODEL = 100, 1 * MIB  # Of one background call.
