"""The one trainer.

`learner` is a single run as pure functions. `engine` maps them over slabs of members, in the
shape that `plan` chooses. `trainer` is the host loop around it: it evaluates, saves and resumes.
"""
