"""What a worker does as its program imports a framework. It imports none by itself."""
