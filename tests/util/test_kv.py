import pytest

import aliquot
from aliquot.util import kv

pytestmark = pytest.mark.usefixtures("runtime")


def test_every_process_sees_one_store_in_which_namespaces_are_apart():
    assert kv.put("best/loss", "0.9", namespace="runs") is False

    assert aliquot.get(aliquot.remote(lambda: kv.get(b"best/loss", namespace=b"runs")).remote()) == b"0.9"
    assert kv.get("best/loss") is None
    assert kv.exists("best/loss", namespace="runs") and not kv.exists("best/loss")


def test_of_several_that_put_without_overwriting_one_wins():
    claim = aliquot.remote(lambda name: kv.put("leader", name, overwrite=False))

    existed = aliquot.get([claim.remote(name) for name in "abcd"])

    assert existed.count(False) == 1
    assert kv.get("leader").decode() == "abcd"[existed.index(False)]


def test_keys_are_listed_and_deleted_by_prefix():
    for key in ("step/2", "step/1", "steps"):
        kv.put(key, b"")

    assert kv.keys("step/") == [b"step/1", b"step/2"]
    assert kv.delete("step/") == 0
    assert kv.delete("step/", del_by_prefix=True) == 2
    assert kv.keys("step") == [b"steps"]


def test_what_is_not_bytes_or_is_too_large_is_refused(monkeypatch):
    monkeypatch.setattr(kv, "_LARGEST_ENTRY", 10)

    with pytest.raises(TypeError, match="bytes or strings, not int"):
        kv.put("step", 3)
    with pytest.raises(ValueError, match="may have 10 bytes, not 14"):
        kv.put("step", bytes(10))
