"""What the controller remembers."""
