"""Programs that the harness starts, one fresh process for each turn."""
