import http.client
import logging
import socket
import struct
import threading
from contextlib import contextmanager

import av
import pytest

import tallyrt
from tallyrt.streaming import frames as frames_module
from tallyrt.streaming import video as video_module
from tallyrt.streaming.video import read_video
from tests.support.fake_counter import FakeCounter, make_test_image, write_video

SESSION_DESCRIPTION = "v=0\r\ns=camera\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:track1\r\n"


@pytest.fixture
def delays(monkeypatch):
    """The reconnection delays in seconds, which are recorded and skipped."""
    recorded_delays = []
    monkeypatch.setattr(video_module, "sleep", recorded_delays.append)
    return recorded_delays


@contextmanager
def serve_connections(*handlers):
    """Yield a loopback address at which each handler gets one connection. Later connections are refused."""

    def accept_connections():
        for index, handle_connection in enumerate(handlers):
            with server.accept()[0] as connection:
                if index == len(handlers) - 1:
                    server.close()
                handle_connection(connection)

    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        threading.Thread(target=accept_connections, daemon=True).start()
        yield address


def create_rtsp_handler(h264_path=None, transports=None):
    """Return a handler that plays `h264_path` and disconnects. Without a file, it refuses and records `transports`."""

    def handle_connection(connection):
        with connection.makefile("rb") as requests:
            while request_line := requests.readline():
                method, headers = request_line.split()[0], http.client.parse_headers(requests)
                status, body = "200 OK", SESSION_DESCRIPTION if method == b"DESCRIBE" else ""
                if method == b"SETUP" and h264_path:
                    status += f"\r\nSession: 1\r\nTransport: {headers['Transport']}"
                elif method == b"SETUP":
                    transports.append(headers["Transport"])
                    status = "461 Unsupported Transport"
                response = f"RTSP/1.0 {status}\r\nCSeq: {headers['CSeq']}\r\nContent-Length: {len(body)}\r\n\r\n{body}"
                connection.sendall(response.encode())
                if method == b"PLAY":
                    send_rtp_packets(connection, h264_path)
                    return

    return handle_connection


def send_rtp_packets(connection, h264_path):
    for index, nal_unit in enumerate(h264_path.read_bytes().split(b"\0\0\1")[1:]):
        packet = struct.pack(">BBHII", 0x80, 96, index, 9000 * index, 1) + nal_unit.rstrip(b"\0")
        connection.sendall(struct.pack(">cBH", b"$", 0, len(packet)) + packet)
    connection.shutdown(socket.SHUT_WR)
    while connection.recv(4096):  # closing with unread data would reset the connection
        pass


def create_http_handler(body, content_length):
    def handle_connection(connection):
        connection.recv(4096)
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (content_length, body))

    return handle_connection


def test_stream_keeps_the_newest_frame_of_a_live_source(tmp_path, monkeypatch):
    data = write_video(tmp_path / "camera.ts", [make_test_image(index % 20) for index in range(60)]).read_bytes()
    all_decoded, read_video = threading.Event(), frames_module.read_video

    def read_and_signal(source):
        yield from read_video(source)
        all_decoded.set()

    def send_video():
        with server.accept()[0] as connection:
            connection.sendall(data)

    monkeypatch.setattr(frames_module, "read_video", read_and_signal)
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=send_video, daemon=True).start()
        address = f"127.0.0.1:{server.getsockname()[1]}"
        frames = list(tallyrt.stream(FakeCounter(lambda _: all_decoded.wait(60)), f"tcp://admin:hunter2@{address}"))
    assert len(frames) <= 2 and (frames[-1].index, frames[-1].result.count) == (59, 19)
    assert frames[-1].source == f"tcp://{address}"


def test_stream_redacts_a_camera_password_in_errors():
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        (frame,) = tallyrt.stream(
            FakeCounter(), f"rtsp://admin:hunter2@127.0.0.1:{unlistening_socket.getsockname()[1]}/live"
        )
    assert "refused" in frame.error and "hunter2" not in repr(frame)
    with pytest.raises(tallyrt.Error, match="refused"):
        _ = frame.result


def test_read_video_requests_rtsp_over_tcp_before_udp(delays):
    transports = []
    with serve_connections(create_rtsp_handler(transports=transports)) as address:
        (frame,) = read_video(f"rtsp://{address}/live")
    assert [transport.split(";")[0] for transport in transports[:2]] == ["RTP/AVP/TCP", "RTP/AVP/UDP"]
    assert frame.error.startswith("cannot read rtsp://127.0.0.1") and not delays


def test_read_video_reconnects_with_bounded_backoff(tmp_path, delays):
    before = write_video(tmp_path / "a.h264", [make_test_image(1)] * 5)
    after = write_video(tmp_path / "b.h264", [make_test_image(2, (48, 32))] * 5)
    with serve_connections(create_rtsp_handler(before), lambda _: None, create_rtsp_handler(after)) as address:
        *frames, last_frame = read_video(f"rtsp://{address}/live")
    assert [frame.image and frame.image.size for frame in frames] == [(32, 24)] * 5 + [None] + [(48, 32)] * 5 + [
        None
    ] * 14
    assert [frame.index for frame in frames] == list(range(25))
    times = [frame.time for frame in frames if frame.time is not None]
    assert len(times) >= 8 and times == sorted(times)
    assert delays == [0.25, 0.5, 0.25, 0.5, 1, 2, 4, *[5] * 10]
    assert last_frame.index is None and "refused" in last_frame.error


def test_read_video_follows_a_live_stream_to_a_new_pid(tmp_path):
    data = write_video(tmp_path / "a.ts", [make_test_image(1)] * 80).read_bytes()  # longer than FFmpeg probes
    with (
        av.open(str(tmp_path / "a.ts")) as original,
        av.open(str(tmp_path / "b.ts"), "w", container_options={"mpegts_start_pid": "300"}) as copy,
    ):
        stream = copy.add_stream_from_template(original.streams.video[0])
        for packet in filter(lambda packet: packet.size, original.demux()):
            packet.stream = stream
            copy.mux(packet)
    with serve_connections(lambda connection: connection.sendall(data + (tmp_path / "b.ts").read_bytes())) as address:
        assert [frame.error for frame in read_video(f"tcp://{address}")] == [None] * 160


def test_read_video_does_not_repeat_an_interrupted_download(tmp_path, delays):
    data = write_video(tmp_path / "a.h264", [make_test_image(index) for index in range(20)]).read_bytes()
    with serve_connections(create_http_handler(data, len(data) + 1000)) as address:
        *frames, last_frame = read_video(f"http://{address}/a.h264")
    assert frames and last_frame.error and not delays


def test_read_video_keeps_secrets_out_of_frames_and_logs(tmp_path, delays, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "libav")
    handler = create_rtsp_handler(write_video(tmp_path / "a.h264", [make_test_image(1)] * 5))
    av.logging.set_level(av.logging.TRACE)
    try:
        with serve_connections(handler) as address:
            frames = list(read_video(f"rtsp://admin:hunter2@{address}/hunter3/main?token=hunter4"))
    finally:
        av.logging.set_level(None)
    assert frames[0].image and "reconnecting" in caplog.text
    assert "hunter" not in f"{frames} {caplog.text} {capfd.readouterr()}"
