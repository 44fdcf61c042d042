class Violation(AssertionError):
    """A promise was broken."""


def require(condition, complaint):
    if not condition:
        raise Violation(complaint)
