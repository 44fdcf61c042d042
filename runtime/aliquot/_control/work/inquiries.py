"""Passes questions on to clients and agents, and their findings back.

Calls live in their callers and on their workers' boards, so only those can say where a call is. The
controller keeps no record of a question: the asker sets the deadline.
"""

from aliquot._control.state.records import Asker, Client, Node
from aliquot._control.state.state import LATER, State
from aliquot._wire import messages, queries


def inquire(state: State, asker: Asker, query: queries.Inquire) -> object:
    inquiry = messages.Inquiry(asker.client.id, asker.reply, query.question)
    if isinstance(query.target, str) and query.target in state.nodes:
        state.tell_agent(state.nodes[query.target], inquiry)
    elif isinstance(query.target, int) and query.target in state.clients:
        state.tell(state.clients[query.target], inquiry)
    else:
        return None
    return LATER


def on_finding(state: State, sender: Client | Node, finding: messages.Finding) -> None:
    if asker := state.clients.get(finding.asker):
        state.answer(Asker(asker, finding.reply), finding.value)
