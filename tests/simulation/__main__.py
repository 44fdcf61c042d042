"""Runs seeded histories until the events are spent: `python -m tests.simulation --events 10000000`."""

import argparse
import time

from tests.simulation.world import World


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--events", type=int, default=1, help="go on to later seeds until this many have run")
    parser.add_argument("--more-nodes", type=int, default=0, help="beside the usual one to four")
    parser.add_argument("--trace", action="store_true", help="print all that the controller hears and says")
    options = parser.parse_args()
    histories = events = handled = 0
    while events < options.events:
        world = World(
            options.seed + histories, print if options.trace else None, more_nodes=options.more_nodes
        ).run()
        histories, events, handled = histories + 1, events + world.events, handled + world.handled
        if events >= options.events or not histories % 200:
            print(
                f"Seeds {options.seed} to {world.seed}: {events:,} events, {handled:,} of them messages to "
                f"the controller, in {time.process_time():.0f} s of CPU. Every promise held.",
                flush=True,
            )


main()
