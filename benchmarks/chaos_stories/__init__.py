"""What the chaos benchmark runs. A story does one piece of work, and returns how many results it checked."""
