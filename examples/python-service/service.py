"""A service in Python that sends and receives events with pgonce, and has no broker's client.

POST /payments  records a payment, and enqueues its event in the same transaction.
POST /events    is where `relay forward` delivers. It applies each payment to a balance, once.

It reads DATABASE_URL, WEBHOOK_SECRET and HTTP_ADDR. See docs/webhooks.md.
"""

import base64
import hmac
import json
import os
import time
from email.message import Message
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import psycopg
from psycopg.types.json import Jsonb

DATABASE_URL = os.environ["DATABASE_URL"]
SIGNING_KEY = base64.b64decode(os.environ["WEBHOOK_SECRET"].removeprefix("whsec_"))
MAX_BODY_BYTES = 1 << 20
MAX_SIGNATURE_AGE_SECONDS = 300

TABLES = """
CREATE TABLE IF NOT EXISTS payments (id text PRIMARY KEY, account text NOT NULL, cents bigint NOT NULL);
CREATE TABLE IF NOT EXISTS balances (
    account text PRIMARY KEY, cents bigint NOT NULL CONSTRAINT not_overdrawn CHECK (cents >= 0));
"""


def record_payment(body: bytes) -> None:
    payment = json.loads(body)
    with psycopg.connect(DATABASE_URL) as db:  # one transaction
        db.execute("INSERT INTO payments VALUES (%(id)s, %(account)s, %(cents)s)", payment)
        db.execute(
            """SELECT pgonce.enqueue_json(source => 'payments', topic => 'payments', type => 'payment.made',
                payload => %s, key => %s, biz_id => %s)""",
            (Jsonb(payment), payment["account"], payment["id"]),
        )


def apply_event(headers: Message, body: bytes) -> None:
    if unquote(headers["ce-type"]) != "payment.made":
        raise ValueError("the type is unknown")
    payment = json.loads(body)
    with psycopg.connect(DATABASE_URL) as db:  # one transaction
        claim = db.execute("SELECT pgonce.claim('balances', 'webhook', 'delivery', %s)", (headers["webhook-id"],))
        if claim.fetchone() == (False,):
            return  # a repeat of what is applied already
        db.execute("INSERT INTO balances VALUES (%(account)s, 0) ON CONFLICT DO NOTHING", payment)
        db.execute("UPDATE balances SET cents = cents + %(cents)s WHERE account = %(account)s", payment)


def is_signed(headers: Message, body: bytes) -> bool:
    """Checks a Standard Webhooks signature, as the package standardwebhooks does."""
    timestamp = headers.get("webhook-timestamp", "")
    if not timestamp.isdecimal() or abs(time.time() - float(timestamp)) > MAX_SIGNATURE_AGE_SECONDS:
        return False
    signed = f"{headers['webhook-id']}.{timestamp}.".encode() + body
    expected = b"v1," + base64.b64encode(hmac.digest(SIGNING_KEY, signed, "sha256"))
    return any(hmac.compare_digest(expected, given) for given in headers.get("webhook-signature", "").encode().split())


class Handler(BaseHTTPRequestHandler):
    timeout = 30

    def do_POST(self) -> None:
        try:
            status, text = self.route(), ""
        except (ValueError, KeyError, TypeError, psycopg.DataError, psycopg.IntegrityError) as error:
            status, text = HTTPStatus.UNPROCESSABLE_ENTITY, str(error)  # No retry would help, so it is parked.
        except psycopg.Error as error:
            self.log_error("%s", error)
            status, text = HTTPStatus.INTERNAL_SERVER_ERROR, "the database failed"  # It is retried.
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(text.encode())

    def route(self) -> HTTPStatus:
        length = int(self.headers.get("Content-Length", 0))
        if not 0 <= length <= MAX_BODY_BYTES:
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        body = self.rfile.read(length)
        if self.path == "/payments":
            record_payment(body)
        elif self.path != "/events":
            return HTTPStatus.NOT_FOUND
        elif not is_signed(self.headers, body):
            return HTTPStatus.UNAUTHORIZED
        else:
            apply_event(self.headers, body)
        return HTTPStatus.OK


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # The default of 5 is less than the calls that arrive at once.


def main() -> None:
    with psycopg.connect(DATABASE_URL) as db:
        db.execute(TABLES)
    host, port = os.environ.get("HTTP_ADDR", "127.0.0.1:8083").rsplit(":", 1)
    Server((host, int(port)), Handler).serve_forever()


if __name__ == "__main__":
    main()
