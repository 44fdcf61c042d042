import io
import re
import sys
from types import SimpleNamespace

import pytest

from aliquot import tune

pytestmark = pytest.mark.usefixtures("slurm_job")


def sweep(**options):
    space = {"tag": tune.grid_search(["[/red]", "\x1b[2J\n"]), "fixed": 0}
    objective = {"metric": "loss", "mode": "min"}
    tune.run(
        lambda c: {"loss": len(c["tag"]) / 4},
        config=space,
        resources_per_trial={"gpu": 3},
        **objective,
        **options,
    )


def test_plain_lines_say_where_each_trial_ran_and_which_is_best(capsys):
    sweep()

    lines = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"lambda_\w+_00000 started on \S+ GPU 4,6,7: tag=\[/red\]", lines[1])
    assert re.fullmatch(r"lambda_\w+_00000 done at result 1: loss=1.5", lines[2])
    assert re.fullmatch(r"Trials: 2 done. Best loss: 1.25, from \w+_00001 \(tag=\\x1b\[2J\\n\)", lines[-1])


@pytest.mark.parametrize(("verbose", "count"), [(0, 0), (1, 6), (2, 8)])
def test_verbose_sets_how_many_lines_there_are(capsys, verbose, count):
    sweep(verbose=verbose)

    assert len(capsys.readouterr().out.splitlines()) == count


def test_a_label_that_the_output_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii"))

    tune.run(lambda config: {"größe": 1})

    assert rb"gr\xf6\xdfe=1" in output.buffer.getvalue()


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_a_table_with_the_best_on_top_and_users_text_as_text(monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setenv("LINES", "40")

    sweep()

    best, other = terminal.getvalue().rpartition("best loss")[2].splitlines()[1:3]
    assert best.split()[1:] == ["done", "GPU", "4,6,7", "1", "1.25", r"tag=\x1b[2J\n"]
    assert other.split()[-2:] == ["1.5", "tag=[/red]"]


@pytest.mark.parametrize("objective", [{}, {"metric": "mean_validation_accuracy_top_5", "mode": "max"}])
def test_80_columns_show_each_trials_whole_id_and_devices(monkeypatch, objective):
    def train_the_image_classifier(config):
        return {"mean_validation_accuracy_top_5": 0.5, "mean_training_loss": 0.25}

    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", "24")
    space = {f"learning_rate_{layer}": tune.uniform(0, 1) for layer in range(4)}

    (trial,) = tune.run(
        train_the_image_classifier, config=space, resources_per_trial={"gpu": 3}, **objective
    ).trials

    assert re.search(rf"{trial.trial_id} +done +GPU 4,6,7 +1 ", terminal.getvalue())


def test_a_cli_reporter_prints_the_chosen_columns_with_the_best_first(capsys):
    reporter = tune.CLIReporter(metric_columns={"loss": "L"}, sort_by_metric=True, max_report_frequency=999)
    reporter.add_metric_column("training_iteration", "steps")

    sweep(progress_reporter=reporter)

    _, _, last = capsys.readouterr().out.split("== Status")  # One at the start, and one at the end.
    assert "Trials: 2 done. Best loss: 1.25" in last
    assert [line.split()[-4:] for line in last.splitlines()[3:6]] == [
        ["status", "tag", "L", "steps"],
        ["TERMINATED", r"\x1b[2J\n", "1.25", "1"],
        ["TERMINATED", "[/red]", "1.5", "1"],
    ]


def test_a_table_infers_its_metrics_and_limits_its_rows_until_the_end(capsys):
    options = {"num_samples": 3, "raise_on_failed_trial": False, "verbose": 0}
    trials = tune.run(lambda config: (tune.report(a=1, b="text", c=2, d=3), 1 / 0), **options).trials
    reporter = tune.CLIReporter(max_progress_rows=1, max_error_rows=2, infer_limit=2)

    reporter.report(trials, False)
    running = capsys.readouterr().out
    reporter.report(trials, True)
    done = capsys.readouterr().out

    assert re.search(r"iter +total time \(s\) +a +c\n", running) and "2 more trials" in running
    assert [(each.count(" ERROR "), each.count("ZeroDivisionError")) for each in (running, done)] == [
        (1, 2),
        (3, 3),
    ]


def test_a_reporter_of_ones_own_is_asked_while_the_sweep_runs_and_at_its_end(capsys):
    class Watcher(tune.ProgressReporter):
        def setup(self, **about):
            self.about, self.seen = about, []

        def should_report(self, trials, done=False):
            return True

        def report(self, trials, done, *sys_info):
            self.seen.append((done, [trial.status for trial in trials]))

    sweep(progress_reporter=(watcher := Watcher()), verbose=0)

    assert (watcher.about["total_samples"], watcher.about["metric"]) == (2, "loss")
    assert (False, ["TERMINATED", "RUNNING"]) in watcher.seen
    assert watcher.seen[-1] == (True, ["TERMINATED"] * 2) and not capsys.readouterr().out


def test_a_notebook_gets_one_table_that_is_updated_with_users_text_as_text(monkeypatch):
    shown, updates = [], []

    def display(page, display_id):
        shown.append(page)
        return SimpleNamespace(update=updates.append)

    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(HTML=str, display=display))

    tune.run(
        lambda c: 1, config={"x": tune.choice(["<b>"])}, progress_reporter=tune.JupyterNotebookReporter()
    )

    assert len(shown) == 1 and "<td>TERMINATED</td><td>&lt;b&gt;</td>" in updates[-1]
