"""What the model says, whichever runtime asks."""

TASK = "Do the job."
NEXT_TURN = "Something else now."
FIRST_WORDS = "Once upon a time"
LAST_WORDS = "The end."
ANSWER = "All done."

# How long a tool or a reply goes on after a stop that does not cut it off, in seconds.
PATIENCE = 3.0

# For each scene and agent, the tools that each reply calls. The scene "text" has one long reply.
PLANS = {
    "tool": {"parent": [["slow"]]},
    "parallel": {"parent": [["quick", "slow"]]},
    "nested": {"parent": [["child"]], "child": [["quick"], ["slow"]]},
    "text": {"parent": []},
    "charged": {"parent": [["slow"]]},
    "charging": {"parent": [["slow"]]},
    "aborted": {"parent": [["slow"]]},
    "abandoned": {"parent": [["quick"], ["slow"]]},
}

# In these scenes a tool begins by charging a card. The stop comes after the charge, except that in
# "charging" it comes when the bank has taken the money and has not yet answered.
CHARGERS = {"charged": "slow", "charging": "slow", "aborted": "slow", "abandoned": "quick"}
# In these, the stop is always a `kill -9`.
CRASH_SCENES = ("charging", "abandoned")

# For each scene, the kinds of sequel that another process tries.
SEQUELS = {
    "tool": ["resume"],
    "parallel": ["next turn", "resume"],
    "nested": ["next turn", "resume"],
    "text": ["next turn"],
    "charged": ["resume"],
    "charging": ["resume"],
    "aborted": [],
    "abandoned": ["give up"],
}


def result_of(tool):
    return f"real result of {tool}"


def is_next_turn(history):
    return any(item.kind == "user" and NEXT_TURN in item.text for item in history)


def calls_to_make(scene, agent, history):
    """The first planned calls that have no result, so a call that was lost is made again."""
    if is_next_turn(history):
        return []
    answered = {item.tool for item in history if item.kind == "result"}
    for tools in PLANS[scene][agent]:
        if missing := [tool for tool in tools if tool not in answered]:
            return missing
    return []
