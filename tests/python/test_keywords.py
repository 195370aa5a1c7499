"""Keyword and hybrid search from Python."""

import pytest

import foreshore

TEAS = {
    "green": ({"name": "Green teas", "tags": ["Japan"], "pence": 300}, [0.0, 1.0]),
    "black": ({"name": "Strong black tea", "tags": [], "pence": 200}, [1.0, 0.0]),
    "mocha": ({"name": "Café mocha", "tags": ["sweet"], "pence": 250}, [0.9, 0.0]),
}


def test_items_are_found_by_text_by_vector_and_by_both(site):
    db = site.admin
    db.create_index("stock", "words", text=["name", "tags"], language="en")
    db.create_index("stock", "near", dim=2, metric="l2")
    db.write(foreshore.Put("stock", name, it, vector=at) for name, (it, at) in TEAS.items())

    [hit] = db.search("stock", text="JAPAN")
    assert (hit.id, hit.distance) == ("green", None) and hit.score > 0
    assert [it.id for it in db.search("stock", text="caf*")] == ["mocha"]
    assert [it.id for it in db.search("stock", text="tea", where="pence < 300")] == ["black"]
    assert db.search("stock", text=' "(* ') == []
    assert db.search("stock", [1, 0], k=1)[0].score is None

    first, second, _ = db.search("stock", [1, 0], text="mocha")
    assert (first.id, first.score) == ("mocha", pytest.approx(1 / 61 + 1 / 62))
    assert (second.id, second.score, second.distance) == ("black", pytest.approx(1 / 61), 0)

    with pytest.raises(foreshore.InvalidError, match="a vector or a text"):
        db.search("stock")
    with pytest.raises(TypeError, match="text="):
        db.search("stock", "tea")
