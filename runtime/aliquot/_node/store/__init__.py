"""The node's large objects, in shared memory and on disk."""
