"""The agent itself: it joins the node's parts, and serves its drivers and workers."""
