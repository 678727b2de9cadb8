"""The race kit, which runs a scenario with a fault at each scheduler step and checks the promises.

Its public names are exported by `trioagent.testing`. Its own words are these:

    schedule  some faults, each at a scheduler step, and the seed of Trio's scheduler
    play      one run of a scenario under one schedule, in a Trio run of its own
    baseline  the play with no fault
    worker    one runner in a simulated process; when it is stopped, the next one takes over
    trouble   a fault that a living worker must come through: an outage, a freeze or a clock step
    chance    a step at which an armed fault finds something to strike, such as a request
    repair    a call of an effect's check or undo
    facts     what the kit itself has seen tools, effects, models and the store do in a play

`_explore` chooses schedules, and `_search` tries them and shrinks one that fails. Each `_play` has
`_workers`, on which `_faults` and `_troubles` land. They bring `_answers`, see to the `_recovery`
of sleeping runs and due undos, and may end with a `_new_message`. `_observer`, `_effect_observer`,
`_own_failures` and `_store` gather the `_facts`, and `checks` holds the rules that judge them.
"""
