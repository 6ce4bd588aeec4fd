import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from standardwebhooks import Webhook

from sdtriton.gateway.jobs import webhooks
from sdtriton.gateway.store.keys import new_webhook_secret
from support.gateway import GENERATIONS, QUICK, problem_of
from support.jobs import ASYNC, NO_TRITON, collect, gateway_here, submit
from support.load import wait_until


@contextmanager
def receiver(statuses):
    """Answers with these in turn. Yields its URL, and each post's path, headers and body."""
    posts = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append((self.path, dict(self.headers), self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(statuses[min(len(posts), len(statuses)) - 1])
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/hook", posts
        server.shutdown()


def count_deliveries(store):
    with store.database.reading() as connection:
        return connection.exec_driver_sql("SELECT count(*) FROM webhook_deliveries").scalar()


def test_a_webhook_is_signed_and_retried_even_by_the_next_gateway(server, tmp_path, monkeypatch):
    monkeypatch.setattr(webhooks, "RETRY_SECONDS", (2, 0, 0))
    secret = new_webhook_secret()
    with receiver([500, 307, 204]) as (url, posts):
        with gateway_here(server.url("grpc"), tmp_path) as here:
            api, other = here.add_key("alice", webhook_url=url, webhook_secret=secret), here.add_key("bob")
            collect(other, submit(other))
            assert problem_of(api.post(GENERATIONS, json={**QUICK, "webhook": url}, headers=ASYNC), 400)
            submit(api, job_id="mine")
            wait_until(lambda: posts)
        with gateway_here(NO_TRITON, tmp_path) as here:
            wait_until(lambda: not count_deliveries(here.store))
    assert [(path, headers["webhook-id"]) for path, headers, _ in posts] == [("/hook", posts[0][1]["webhook-id"])] * 3
    for _, headers, body in posts:
        event = Webhook(secret).verify(body, headers)
        assert (event["type"], event["data"]["job_id"], event["data"]["state"]) == ("job.done", "mine", "done")
        assert QUICK["prompt"].encode() not in body


def test_a_webhook_is_given_up_after_its_retries_or_a_410(server, tmp_path, monkeypatch):
    monkeypatch.setattr(webhooks, "RETRY_SECONDS", (0, 0))
    with receiver([500, 500, 500, 410]) as (url, posts), gateway_here(server.url("grpc"), tmp_path) as here:
        api = here.add_key("alice", webhook_url=url, webhook_secret=new_webhook_secret())
        for total in (3, 4):
            collect(api, submit(api))
            wait_until(lambda: not count_deliveries(here.store))
            assert len(posts) == total
