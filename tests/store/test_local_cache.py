import diskcache

from safelight.store.local_cache import LocalCache


def test_the_local_copies_stay_within_their_size(tmp_path):
    (tmp_path / "items").mkdir()
    cache = LocalCache(tmp_path, 2 * 10**6)
    for number in range(50):
        cache.put(f"{number:04d}", bytes(10**5))
        assert sum(path.stat().st_size for path in tmp_path.rglob("*.val")) <= 2 * 10**6
    assert cache.get("0049") == bytes(10**5)
    assert not (tmp_path / "items").exists()


def test_a_pickle_or_a_damaged_database_is_a_miss(tmp_path):
    with diskcache.Cache(tmp_path / "entries") as planted:
        planted["a"] = ["pickled"]
    assert LocalCache(tmp_path, 10**6).get("a") is None
    (tmp_path / "other/entries").mkdir(parents=True)
    (tmp_path / "other/entries/cache.db").write_bytes(b"rot" * 1000)
    cache = LocalCache(tmp_path / "other", 10**6)
    cache.put("a", b"x")
    assert cache.get("a") is None
