from tests.support import run_script


def test_workers_follow_the_drivers_arguments_reloads_and_new_folders(tmp_path):
    for folder in ("job", "late", "later"):
        (tmp_path / folder).mkdir()
    (tmp_path / "settings.py").write_text("import sys; ARGUMENTS = sys.argv[1:]; RATE = 1")
    (tmp_path / "job/recipe.py").write_text("RATE = 1")
    (tmp_path / "schedule.py").write_text("STEPS = 4")
    (tmp_path / "late/tokens.py").write_text("class Tokenizer: size = 7")
    (tmp_path / "later/unseen.py").write_text("WORD = 'found'")
    source = """
        import importlib, pathlib, sys, aliquot
        here = pathlib.Path(__file__).parent
        sys.path.append(str(here / "job"))
        sys.argv[1:] = ["--layers", "12"]
        aliquot.init("local", num_cpus=2, preload=["settings"], runtime_env={"working_dir": here / "job"})
        import recipe, settings

        @aliquot.remote
        def read(module, name):
            return getattr(importlib.import_module(module), name)

        @aliquot.remote
        class Old:
            def size(self, tokenizer):
                return tokenizer and tokenizer.size

        def show(module, name):
            print(aliquot.get(read.remote(module, name)))

        old = Old.remote()
        aliquot.get(old.size.remote(None))
        show("settings", "ARGUMENTS"), show("sys", "argv"), show("recipe", "RATE")

        (here / "settings.py").write_text("RATE = 20")
        importlib.reload(settings)
        show("settings", "RATE")

        (here / "job/recipe.py").write_text("RATE = 300")
        del sys.modules["recipe"]
        import recipe
        show("recipe", "RATE")

        import schedule  # After the function's route was found.
        show("schedule", "STEPS")
        (here / "schedule.py").write_text("STEPS = 50")
        del sys.modules["schedule"]
        import schedule
        show("schedule", "STEPS")

        sys.path += [str(here / "late"), str(here / "later")]
        import tokens
        print(aliquot.get(old.size.remote(tokens.Tokenizer())))
        show("unseen", "WORD")
        print(list(aliquot.get(aliquot.remote(lambda: aliquot.get_runtime_context().runtime_env).remote())))
    """
    done = run_script(tmp_path, source)

    arguments, argv = ["--layers", "12"], [str(tmp_path / "script.py"), "--layers", "12"]
    expected = [arguments, argv, 1, 20, 300, 4, 50, 7, "found", ["working_dir"]]
    assert done.stdout.splitlines() == list(map(str, expected)), done.stderr
