"""Each kind of job is the module of its name, whose `KIND` keeps to `protocol.py`."""
