"""What connects the calling side's logic to threads, event loops and shared memory."""
