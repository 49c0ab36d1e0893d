"""A program written against one release keeps working with the next."""

import public_api


def test_the_public_names_and_signatures_are_those_pinned():
    pinned, current = (
        set(public_api.PINNED.read_text("utf-8").splitlines()),
        set(public_api.lines()),
    )
    assert not pinned - current, "these are promised to users, and are gone or changed"
    assert not current - pinned, "to promise these too, run `python tests/public_api.py`"
