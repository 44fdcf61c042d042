"""Nodes and drivers as they come and go."""

from aliquot._control.state.records import Client, Job, Node, Worker
from aliquot._control.state.state import State
from aliquot._control.work import deaths, devices, endings, groups, losses, workers
from aliquot._core import FrameError
from aliquot._wire import messages
from aliquot._wire.specs import Identity


def add_node(state: State, message: messages.NodeJoined) -> None:
    spec = message.spec
    try:
        number = -1 if spec.guest else state.ledger.add_node(spec.amounts, devices.cards_of(spec))
        node = state.nodes[spec.id] = Node(spec, number)
    except (TypeError, ValueError) as error:
        raise FrameError(str(error)) from None
    state.changed(node)
    if state.agents_keep_small_values:
        state.tell_agent(node, messages.KeepSmallValues(True))
    if spec.guest:
        return
    state.nodes_by_number[node.number] = node
    state.node_sets.clear()
    state.cluster.node_cpus += spec.amounts.get("CPU", 0)
    state.cluster.waitlist.wake_sleepers()
    state.cluster.gainers.add(node.number)
    state.unsettled[state.cluster] = None


def on_node_lost(state: State, node: Node, message: messages.NodeLost) -> None:
    deaths.record_loss(state, node, message.reason)
    node.death = message.reason
    state.changed(node)
    for client in list(node.clients.values()):
        if isinstance(client, Worker):
            endings.forget_worker(state, client, f"was lost with its node {node.spec.host}: {message.reason}")
        else:
            endings.on_driver_left(state, node, messages.DriverLeft(client.id))
    losses.forget_node(state, node)
    del state.nodes[node.spec.id]
    if node.spec.guest:
        return
    del state.nodes_by_number[node.number]
    state.cluster.node_cpus -= node.spec.amounts.get("CPU", 0)
    state.lost_nodes.append(node)
    state.node_sets.clear()
    damaged = set(state.ledger.remove_node(node.number))
    for group in state.groups.values():
        if group.inside.number in damaged:
            groups.lose_bundles(state, group)
    for pool in state.pools():
        pool.waitlist.wake_all()
        state.unsettled[pool] = None
    state.review_soon()


def add_driver(state: State, node: Node, client_id: int, message: messages.Join) -> None:
    if client_id in state.clients:
        raise FrameError("A client joined twice.")
    number = next(state.job_ids)
    job = state.jobs[number] = Job(number, number, message.job, state.cluster)
    driver = job.driver = Client(client_id, node, job, state.time_of_day, message.job.pid)
    state.clients[client_id] = node.clients[client_id] = driver
    state.changed(job)
    if not job.spec.observer:
        workers.introduce(state, job, node)
    spec = job.spec
    identity = Identity(client_id, state.new_id_block(), number, spec.namespace, spec.runtime_env)
    state.tell(driver, messages.Welcome(identity))


def on_printed(state: State, node: Node, message: messages.Printed) -> None:
    worker = state.workers.get(message.worker)
    if worker is None:
        return
    if worker.actor is None and message.call:
        worker.label = message.call
    state.history.add_output(worker, message)
    if worker.job.driver is None or not worker.job.spec.log_to_driver:
        return
    where = "" if worker.node is worker.job.driver.node else f", ip={node.spec.host}"
    pid = f" pid={message.pid}" if message.pid else ""  # While its environment is built, it has none.
    label = f"{worker.own_repr or worker.label}{pid}{where}"
    state.tell(worker.job.driver, messages.Output(label, message.stream, message.lines))
