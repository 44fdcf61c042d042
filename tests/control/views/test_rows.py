from aliquot._control.controller import Controller
from aliquot._wire import messages, queries
from tests.control.harness import DRIVER, Rig


def test_jobs_are_listed_with_their_times_and_observers_are_not():
    rig = Rig(Controller(clock_zero=1000), CPU=1)
    rig.add_driver(DRIVER + 1, observer=True)
    rig.wait(1)
    trainer = rig.add_driver(DRIVER + 2, pid=77, entrypoint="python train.py")
    rig.wait(2)
    rig.report("home", messages.DriverLeft(trainer))

    running, ended = rig.ask(queries.JobRows())

    assert (running["status"], running["end_time_ms"]) == ("RUNNING", None)
    assert (ended["status"], ended["driver_pid"], ended["entrypoint"]) == ("SUCCEEDED", 77, "python train.py")
    assert (ended["start_time_ms"], ended["end_time_ms"]) == (1_001_000, 1_003_000)
    assert rig.ask(queries.JobRows(dead_too=False)) == [running]


def test_a_dead_worker_stays_listed_with_how_it_ended():
    rig = Rig(CPU=1)
    actor = rig.create_actor(CPU=1)
    rig.exit(actor.worker.id, code=3)

    driver, worker = rig.ask(queries.WorkerRows())

    assert (driver["worker_type"], driver["is_alive"]) == ("DRIVER", True)
    assert (worker["is_alive"], worker["actor_id"]) == (False, f"{actor.spec.id:016x}")
    assert "exited with code 3" in worker["exit_detail"]
