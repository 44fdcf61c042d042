"""The controller: a state machine without I/O that decides who runs where."""
