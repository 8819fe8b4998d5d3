"""One counter inside your own threaded server: load it once, and call it from any thread with no lock.

python examples/threaded_server.py bundles/geco

It starts on loopback, sends itself two images at once, and prints the counts. `tallyrt serve` is the full server.
"""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import tallyrt
from tallyrt.samples import COINS

counter = tallyrt.load(sys.argv[1])
prompt = counter.prompt(COINS.path, COINS.exemplars)  # or tallyrt.Prompt.load(path)


class CountHandler(BaseHTTPRequestHandler):
    """Responds to a PUT of an image file with its count."""

    def do_PUT(self) -> None:
        image = self.rfile.read(int(self.headers["Content-Length"]))  # pass bytes: a string would be read as a path
        try:
            status, body = 200, {"count": counter.count(image, prompt=prompt).count}
        except tallyrt.Error as error:
            status, body = 422, {"detail": str(error)}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


def request_count(image: bytes) -> int:
    """Send an image file to the server, and return its count."""
    connection = HTTPConnection("127.0.0.1", server.server_port)
    connection.request("PUT", "/", image)
    return json.load(connection.getresponse())["count"]


with ThreadingHTTPServer(("127.0.0.1", 0), CountHandler) as server, ThreadPoolExecutor() as clients:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(list(clients.map(request_count, [COINS.path.read_bytes()] * 2)))
    server.shutdown()
