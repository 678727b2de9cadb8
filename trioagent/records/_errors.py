"""The errors that trioagent raises.

Whoever raises one writes a message that names the cause and the remedy.
"""


class TrioAgentError(Exception):
    """The base of trioagent's errors.

    A bad argument raises a plain `TypeError` or `ValueError` instead. Warnings go to the
    `trioagent` logger. So do the tracebacks of tools, at the level `INFO`.

    Args:
        message: The cause, and what to do about it.
        run_id: The run concerned, where there is one.
    """

    def __init__(self, message: str = "", *, run_id: str | None = None) -> None:
        super().__init__(message)
        self.run_id = run_id


class RunNotFound(TrioAgentError):
    """The store has no run with this id."""


class RunBusy(TrioAgentError):
    """The run has a live owner, so it cannot be taken up here."""


class RunConflict(TrioAgentError):
    """The request does not agree with what is stored.

    The `run_id` may exist with another app, user, session or message. A Rollback may name a run
    that is not its session's latest, or need a choice for the run's effects. Or the undo that is to
    be dismissed is not due.
    """


class RunOver(TrioAgentError):
    """The run has ended or is stopping, and takes no more messages."""


class RunIncompatible(TrioAgentError):
    """The code no longer has, or no longer fits, an agent, a tool or an effect of the run.

    It is also raised if the run's steps now have another order. Nothing is run or undone. The run
    can still be resumed by code that fits, and an Abort still works.
    """


class SessionBusy(TrioAgentError):
    """Another run of the session is live, or is moving between workers."""


class RunnerClosed(TrioAgentError):
    """The runner is not entered, or is draining."""


class ModelError(TrioAgentError):
    """The model could not be reached, or gave no usable reply.

    The run is stored as "failed", and can be resumed.
    """


class ContextOverflow(ModelError):
    """A request is more than the model, or its server, can take.

    The runtime first tries to send less, and raises this only if that has not helped.
    """


class MediaRefused(ModelError):
    """A server has turned a request down, and a picture or a file in it may be why.

    The runtime first tries to send less, and raises this only if that has not helped.
    """


class InvalidOutput(ModelError):
    """The model's answers did not fit the agent's `output_type`, however often it was told.

    It is also raised if a hook ends the run without an answer that fits.
    """


class Refused(TrioAgentError):
    """Raise this in a hook to say no.

    A tool call that is refused gets the message as its error. Refusing anything else fails the run.
    """


class BadAnswer(TrioAgentError, ValueError):
    """An answer is to no open question, is late, or does not fit its question.

    Nothing was stored. It is also a `ValueError`.
    """


class Expired(TrioAgentError):
    """The question of `ctx.ask` got no answer within its timeout."""


class EffectFailed(TrioAgentError):
    """An effect gave no result. Unless this is an `EffectUncertain`, it did not happen.

    `error_type` is the name of the class of what it last raised, if it did. That exception itself
    is only logged, because a call that runs again could not be given it.
    """

    def __init__(
        self, message: str = "", *, run_id: str | None = None, error_type: str | None = None
    ) -> None:
        super().__init__(message, run_id=run_id)
        self.error_type = error_type


class EffectUncertain(EffectFailed):
    """An effect gave no result, and may have happened. It is undone when its call ends."""


class ModelCallLimit(TrioAgentError):
    """The run needs more model calls than `max_model_calls` allows.

    It is also raised at the limits that follow from that one, on steps and on replies from hooks.
    The run is stored as "failed", and can be resumed.
    """


class StoreError(TrioAgentError):
    """The store cannot be opened, read or written."""

    # Whether the store is working, but refuses this one request for good. Trying again is then of
    # no use.
    _is_refusal = False
    # Whether a later release could serve the request. During a deploy, another worker may already
    # run that release.
    _needs_upgrade = False
