import pytest

from dist_convert.errors import redact


@pytest.mark.parametrize(
    "text, shown",
    [
        ("s3://KEY:abc/def+ghi@bucket/x is gone", "s3://bucket/x is gone"),
        ("https://token@host/x?signature=abc", "https://host/x"),
        ("http://host:9000/model@main", "http://host:9000/model@main"),
        ("hf://org/name@0123/file", "hf://org/name@0123/file"),
    ],
)
def test_logins_and_signatures_leave_a_url(text, shown):
    assert redact(text) == shown
