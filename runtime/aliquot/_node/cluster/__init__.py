"""How agents form a cluster: the head, its members, and the heartbeats between them."""
