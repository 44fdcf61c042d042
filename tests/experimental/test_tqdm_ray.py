from aliquot.experimental.tqdm_ray import tqdm


def test_a_bar_passes_its_items_on_and_reports_once_at_the_end(capsys):
    assert list(tqdm(range(1500), desc="roll\nouts", flush_interval_s=600)) == list(range(1500))

    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("roll\\nouts: 1,500/1,500 it (100%)")


def test_updates_are_reported_with_or_without_a_total(capsys):
    with tqdm(unit="rows", position=3, flush_interval_s=0) as bar:
        bar.update(2)
        bar.total = 8
        bar.set_description("score")
    bar.close()

    counts = [line.partition(", ")[0] for line in capsys.readouterr().err.splitlines()]
    assert counts == ["2 rows", "score: 2/8 rows (25%)", "score: 2/8 rows (25%)"]
