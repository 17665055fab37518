"""Four published marks that certmark does not offer, to compare its own with.

Each module's `mark` takes a `Bench`. It gives the marked model, and a function that says what share
of the mark another model shows. None of these figures is a p-value.
"""
