"""What lets type checkers see an actor's methods through its handle. Programs never import it."""
