"""The stored format, read from records that are written out here as docs/tune.md describes them."""

import codecs
import json
import math

import pytest

from aliquot import tune
from aliquot.tune._storage.store import Store, record

HEADER = {"format": "aliquot.tune", "version": 1, "event": "sweep", "id": "abc", "seed": 0}
HEADER |= {"trainable": "train", "metric": "loss", "mode": "min"}


def text_of(*curves):
    records = [HEADER]
    for index, curve in enumerate(curves):
        trial = {"trial": f"abc_{index}"}
        names = {"index": index, "name": f"t{index}", "folder": f"t{index}"}
        records.append({"event": "trial", **trial, **names, "config": {"x": index}, "draws": {"x": index}})
        records.append({"event": "start", **trial, "devices": []})
        records += [{"event": "result", **trial, "metrics": {"loss": v}, "checkpoint": None} for v in curve]
        records.append({"event": "end", **trial, "stopped_by": None})
    return "".join(json.dumps({**each, "time": 0}) + "\n" for each in records).encode()


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "results.jsonl").write_bytes(content)
        return tune.ExperimentAnalysis(tmp_path)

    return read


@pytest.mark.parametrize(("mode", "winner"), [("min", 1), ("max", 3)])
@pytest.mark.parametrize("scope", ["last", "all", "avg", "last-5-avg"])
def test_nan_and_infinity_never_win(read, mode, winner, scope):
    analysis = read(text_of([math.nan], [1.0], [-math.inf], [2.0], [math.inf], ["text"], []))

    assert analysis.get_best_config(mode=mode, scope=scope) == {"x": winner}


def test_infinity_may_be_let_in_but_nan_may_not(read):
    analysis = read(text_of([math.nan], [1.0], [-math.inf]))

    assert analysis.get_best_trial(filter_nan_and_inf=False).config == {"x": 2}


def test_scope_says_which_values_count(read):
    analysis = read(text_of([9, 3], [1, math.nan], [2, 4]))

    assert [analysis.get_best_config(scope=scope)["x"] for scope in ("last", "all", "avg")] == [0, 1, 2]


def test_a_missing_best_is_explained(read):
    with pytest.raises(RuntimeError, match="No trial has a finite value of 'loss'"):
        _ = read(text_of([math.nan])).best_config
    with pytest.raises(RuntimeError, match="Did you mean 'loss'"):
        _ = tune.ExperimentAnalysis(read(text_of([1])).experiment_path, default_metric="los").best_config


def test_a_dataframe_has_a_row_for_each_trial(read):
    analysis = read(text_of([1, 5], [3, 2]))

    assert analysis.dataframe()[["config/x", "loss"]].values.tolist() == [[0, 5], [1, 2]]
    assert analysis.dataframe(mode="min")["loss"].tolist() == [1, 2]
    assert analysis.results_df.loc["abc_1", "loss"] == 2
    assert analysis.best_dataframe["loss"].tolist() == [3, 2]


def test_a_file_cut_at_any_byte_keeps_its_whole_records_and_can_be_added_to(read, tmp_path):
    content = text_of([1, 2])
    for length in range(content.index(b"\n") + 1, len(content)):
        whole = content[: length + 1].splitlines(keepends=True)
        expected = sum(b'"result"' in line and line.endswith(b"\n") for line in whole)
        assert sum(len(trial.results) for trial in read(content[:length]).trials) == expected

        store = Store.reopen(tmp_path / "results.jsonl")
        store._journal.append(record("finish"))
        store._journal._file.close()
        lines = (tmp_path / "results.jsonl").read_text().splitlines()
        assert [json.loads(line) for line in lines][-1]["event"] == "finish"


@pytest.mark.parametrize(
    "save",
    [
        lambda content: content.replace(b"\n", b"\r\n"),
        lambda content: codecs.BOM_UTF8 + content,
        lambda content: content.replace(b"\n", b"\n\n"),
        lambda content: content.rstrip(),
        lambda content: content + b"\0" * 40,
    ],
)
def test_a_file_saved_by_an_editor_reads_like_the_original(read, save):
    (trial,) = read(save(text_of([1, 2]))).trials

    assert (trial.status, [result["loss"] for result in trial.results]) == ("TERMINATED", [1, 2])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"version": 1', b'"version": 3', "format version 3"),
        (b'"aliquot.tune"', b'"other"', "does not begin with the header"),
        (b'"start", ', b'"start" ', "Line 3 of"),
        (b'"stopped_by": null, "time": 0}', b'"stopped_by": null, "time": 0,}', "Line 5 of"),
        (b'"name": "t0"', b'"name": "t\xe9"', "Line 2 .* is not UTF-8"),
        (b'"devices": []', b'"devices": 7', "Line 3 .* 'devices' cannot be 7"),
        (b'"event": "end"', b'"event": "ned"', "Line 5 .* its event is 'ned'"),
        (b'"end", "trial": "abc_0"', b'"end", "trial": "x"', "no earlier line introduces"),
        (b'"folder": "t0"', b'"folder": "../t0"', "not the name of a single folder"),
        (b'"checkpoint": null', b'"checkpoint": ".."', "not the name of a single folder"),
    ],
)
def test_damage_is_named_with_its_line(read, old, new, message):
    with pytest.raises(tune.TuneError, match=message):
        read(text_of([1]).replace(old, new))


def test_a_folder_without_a_sweep_cannot_be_restored(tmp_path):
    assert not tune.Tuner.can_restore(tmp_path)
    with pytest.raises(tune.TuneError, match="does not exist"):
        tune.Tuner.restore(tmp_path, lambda config: None)
