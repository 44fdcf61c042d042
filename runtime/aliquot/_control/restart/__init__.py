"""How a head that is started again carries on: what it journals, and what the agents report to it."""
