"""The limits that trioagent enforces. `docs/reference/limits.md` lists them for users."""

MIB = 1024 * 1024

MAX_MESSAGE_SIZE = 32 * MIB  # Characters of text plus bytes of data, from a user or a model.
MAX_VALUE_SIZE = 16 * MIB  # One result or state value, as JSON.
MAX_UPDATE_SIZE = 1 * MIB  # One value that a tool emits, as JSON.
MAX_EFFECT_SIZE = 1 * MIB  # The arguments of one effect, and its result, each as JSON.
# Of one call, or of one step of a workflow. Its waits count too.
MAX_EFFECTS_PER_CALL = 1000
MAX_WAIT = 100 * 366 * 86400.0  # Seconds of one sleep, or of one question's timeout.
MAX_VALUE_DEPTH = 100
MAX_ERROR_LENGTH = 16_384  # Characters of an exception's text that are kept.
MIN_SHOWN_CHARS = 100  # No text is shortened to less for a model.
MAX_CALLS_PER_MESSAGE = 4096
# A small item costs far more time than its bytes do, so counts are limited as well as sizes.
MAX_PARTS_PER_MESSAGE = 10_000
MAX_KEYS_PER_CHANGE = 50_000
# All of an app's `app:` keys, and all of a user's `user:` keys, which every round has to read.
MAX_SHARED_KEYS = 10_000
MAX_SHARED_VALUES = 1_000_000  # With those inside lists and dicts.
MAX_SHARED_SIZE = 32 * MIB
MAX_NESTING_DEPTH = 32  # Of runs, and of the steps in one run.
# `max_model_calls` cannot end a loop that asks no model. So for each call that it allows, a run may
# take this many steps, and get this many replies from hooks.
STEPS_A_MODEL_CALL = 64
MAX_NAME_LENGTH = 512  # Ids of runs and sessions; names of users, apps and agents.
# How often a refused request is made smaller and sent again, for one reply or one summary.
MAX_SMALLER_REQUESTS = 8
# How often in a row a run is picked up after its worker's death, if it stores no reply or result.
MAX_IDLE_RECOVERIES = 3

# How many of the latest updates are kept, and how many bytes of them.
UPDATES_FOR_READERS = 1000, 8 * MIB  # Of one run.
UPDATES_FOR_THE_MODEL = 100, 1 * MIB  # Of one background call.
