"""An edge that keeps only the items that match a filter."""

import pytest
from nodes import WAIT_LIMIT, Site

import foreshore


def test_an_edge_answers_offline_for_its_filter_and_for_nothing_else(site: Site) -> None:
    for id, owner in [("a", "ann"), ("b", "bob")]:
        site.admin.put("notes", id, {"owner": owner})
    anns = "owner = 'ann'"
    with foreshore.open(
        site.folder / "phone", ticket=site.ticket("phone"), follow_where={"notes": anns}
    ) as opened:
        db = opened.with_timeout(WAIT_LIMIT)
        db.sync()
        assert db.status()["filtered"] == [["notes", anns]]
        site.core.stop()
        assert [item.id for item in db.scan("notes", where=anns)] == ["a"]
        with pytest.raises(foreshore.UnavailableError):
            db.get("notes", "b")


def test_a_filter_that_does_not_parse_is_refused_before_the_edge_starts(site: Site) -> None:
    with pytest.raises(foreshore.InvalidError, match="expected"):
        foreshore.open(
            site.folder / "phone", ticket=site.ticket("phone"), follow_where=[("notes", "owner =")]
        )
