import http.client
import json
import socket

from servers import PATIENCE, Reply


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=PATIENCE)


def test_an_offer_to_upgrade_to_http2_is_ignored_and_the_body_is_read(scripted_server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    connection = scripted_server.send("/generate", {"inputs": "say(one)"}, offer)
    assert Reply.read(connection.getresponse()).json == {"generated_text": "one"}
    connection.request("POST", "/generate", json.dumps({"inputs": "say(two)"}), offer)
    assert Reply.read(connection.getresponse()).json == {"generated_text": "two"}
    connection.close()


def test_headers_without_an_end_are_refused(scripted_server):
    with connect(scripted_server) as client:
        client.sendall(b"GET /health HTTP/1.1\r\ncookie: ".ljust(64 * 1024 + 1, b"x"))
        response = http.client.HTTPResponse(client)
        response.begin()
        reply = Reply.read(response)
    assert (reply.status, reply.json["error_type"]) == (431, "validation")


def test_a_large_body_does_not_count_as_headers(scripted_server):
    assert scripted_server.ok("/generate", {"inputs": "say(x)", "junk": "x" * 1_900_000}) == {"generated_text": "x"}


def test_a_connection_without_a_request_is_closed_but_a_long_request_is_not(launch_scripted, tmp_path):
    server = launch_scripted(env={"SCRIPTED_SETTINGS": json.dumps({"idle_seconds": 1})}).wait_until_ready()
    running = server.send("/generate", {"inputs": f"say(done) gate({tmp_path}/open)"})
    with connect(server) as silent, connect(server) as halting:
        halting.sendall(b"GET /hea")
        assert silent.recv(1) == halting.recv(1) == b""
    (tmp_path / "open").touch()
    assert Reply.read(running.getresponse()).json == {"generated_text": "done"}
