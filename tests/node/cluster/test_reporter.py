from aliquot._core import WHOLE
from aliquot._node.cluster.reporter import Reporter
from aliquot._wire import messages, queries
from aliquot._wire.specs import Grant
from tests.control.harness import job_spec


def connected():
    delivered, sent = [], []
    reporter = Reporter(lambda client, message: delivered.append(message))
    reporter.send = lambda client, message, serial: sent.append(message)
    return reporter, delivered, sent


def repeated_by(reporter):
    parts = []
    reporter.report_to(lambda client, message, serial: parts.append(message))
    return [each for each in parts if type(each) not in (messages.ClientReport, messages.NodeReport)]


def grant(reporter, worker, share):
    reporter.from_head(0, messages.StartWorker(worker, 1, b"", (0,), 1, False))
    reporter.from_head(worker, messages.BeginLease(worker, Grant({}, ((0, int(share * WHOLE)),), 0, ())))


def test_an_agent_refuses_a_share_that_a_worker_holds_until_that_one_is_reaped():
    reporter, delivered, sent = connected()
    grant(reporter, 1, 0.6)
    reporter.from_head(0, messages.KillWorker(1, 0.0))

    grant(reporter, 2, 0.6)
    reporter.from_node(0, messages.WorkerExited(1, 1, None, 9, "", None, 0, b"", ()))
    grant(reporter, 3, 0.6)

    assert [each.lease for each in delivered if type(each) is messages.BeginLease] == [1, 3]
    assert messages.KillWorker(2, 0.0) in delivered
    assert "another process still holds" in str(sent[0].failure)


def test_a_message_is_repeated_until_the_third_checkpoint_and_a_request_until_its_answer():
    reporter, _, _ = connected()
    reporter.from_node(7, join := messages.Join(job_spec(), ""))
    reporter.from_node(7, share := messages.Share(11, True, "value"))
    reporter.from_node(7, ask := messages.Ask(12, queries.GroupReady(5)))

    for _ in range(2):
        reporter.from_head(0, messages.Checkpoint())
    assert repeated_by(reporter) == [join, share, ask]
    for _ in range(3):  # A new head begins its own rounds.
        reporter.from_head(0, messages.Checkpoint())
    assert repeated_by(reporter) == [join, ask]
    reporter.from_head(7, messages.Answer(12, True))
    assert repeated_by(reporter) == [join]
