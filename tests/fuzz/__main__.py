"""Fuzzes frames with atheris: `python -m tests.fuzz FOLDER -max_total_time=60`. FOLDER keeps the corpus."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["aliquot._control", "aliquot._wire", "tests.fuzz"]):
    from tests.fuzz import targets

corpus = Path(sys.argv[1])
corpus.mkdir(parents=True, exist_ok=True)
for number, data in enumerate(targets.CORPUS):
    (corpus / f"story-{number}").write_bytes(data)
atheris.Setup(sys.argv, targets.check)
atheris.Fuzz()
