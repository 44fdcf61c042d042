"""What runs in a trial's process. Keep its imports few: every trial pays for them."""
