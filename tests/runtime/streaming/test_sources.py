import random
import re
import string
from pathlib import Path

import pytest

import tallyrt
from tallyrt.streaming.sources import list_sources, redact_url
from tests.support.fake_counter import FakeCounter, make_test_image, write_image


def test_list_sources_expands_directories_and_globs_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("b.PNG", "a[1].png", "deep/c.jpg", "._b.PNG", ".cache/d.png", "labels.txt"):
        write_image(tmp_path / "in[2]" / name, 1)
    assert list_sources("in[2]") == ["in[2]/a[1].png", "in[2]/b.PNG", "in[2]/deep/c.jpg"]
    assert list_sources(["**/*.jpg", Path("in[2]/a[1].png"), "*.gif"]) == [
        "in[2]/deep/c.jpg",
        "in[2]/a[1].png",
        "*.gif",
    ]
    (tmp_path / "empty").mkdir()
    for sources, expected_message in (
        ("empty", "holds no images"),
        (0, "/dev/video0"),
        (make_test_image(1), "takes pixels"),
    ):
        with pytest.raises(tallyrt.Error, match=expected_message):
            tallyrt.stream(FakeCounter(), sources)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://me:se@cret@camera:554/Streaming/Channels/101", "rtsp://camera:554/Streaming/Channels/101"),
        ("rtsp://me:se@c/r#et@camera:554/main", "rtsp://DIGEST"),
        ("http://camera/video.cgi?user=me&pwd=secret", "http://camera/video.cgi/DIGEST"),
        ("http://camera/video?pwd=se@cret", "http://DIGEST"),
        ("rtsp://camera/user=me_password=secret_channel=1.sdp", "rtsp://camera/DIGEST"),
        ("rtsp://camera/123456/main", "rtsp://camera/DIGEST"),
        ("rtmp://server/live/stream1", "rtmp://server/live/DIGEST"),
        ("rtmp://server/live/se@cret", "rtmp://DIGEST"),
        ("srt://[::1]:9000?passphrase=secret", "srt://[::1]:9000/DIGEST"),
        ("--source=rtsp://me:secret@camera/main", "--source=rtsp://camera/main"),
        (str(Path("rtsp://me:secret@camera/main")), "rtsp:/camera/main"),
        ("mirror/http:/a=b@c.mp4", "mirror/http:/a=b@c.mp4"),
    ],
)
def test_redact_url_removes_secrets(url, expected):
    name = redact_url(url)
    assert re.sub("redacted-[0-9a-f]{10}$", "DIGEST", name) == expected
    assert redact_url(name) == name


def test_redact_url_hides_random_tokens_and_keeps_names_distinct():
    generator, names = random.Random(0), set()
    templates = ["rtsps://a/{}", "rtmp://a/live/{}", "https://a/hls/{}/index.m3u8", "https://a/{}.ts", "http://a/?t={}"]
    for template in templates * 2:
        token = "".join(generator.choices(string.ascii_letters + string.digits + "-_", k=generator.randint(6, 30)))
        name = redact_url(template.format(token))
        assert token[:4] not in name and token[-4:] not in name
        names.add(name)
    assert len(names) == 10


def test_redact_url_digest_depends_on_the_channel_but_not_the_password():
    template = "rtsp://camera/user=admin_password={}_channel={}.sdp"
    assert redact_url(template.format("a", 1)) == redact_url(template.format("b", 1))
    assert redact_url(template.format("a", 1)) != redact_url(template.format("a", 2))
