"""Gives classes the names of the public modules that export them."""


def publish(module: str, *classes: type) -> None:
    """Make `classes` print and pickle as members of `module`.

    The public module calls this itself. A class that named a module which is not loaded yet would be
    pickled by value, and arrive as a different class.
    """
    for cls in classes:
        cls.__module__ = module
