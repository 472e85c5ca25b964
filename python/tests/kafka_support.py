"""A topic of Avro records on librdkafka's mock cluster, and a registry of their schemas."""

import io
import json
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

import fastavro
from confluent_kafka import Producer
from support import PATIENCE

TOKEN = "hunter2"
FIELDS = [
    {"name": "id", "type": "long"},
    {"name": "url", "type": "string"},
    {"name": "score", "type": ["null", "double"], "default": None},
]
SCHEMAS = {
    1: {"type": "record", "name": "Upload", "fields": FIELDS[:2]},
    2: {"type": "record", "name": "Upload", "fields": FIELDS},
}


class Registry(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.rpartition("/")[2]
        schema = SCHEMAS[max(SCHEMAS) if name == "latest" else int(name)]
        self.send_response(200 if self.headers["Authorization"] == f"Bearer {TOKEN}" else 401)
        self.end_headers()
        self.wfile.write(json.dumps({"schema": json.dumps(schema)}).encode())

    def log_message(self, *_):
        pass


class Topic(ThreadingTCPServer):
    def __init__(self, scratch):
        super().__init__(("127.0.0.1", 0), Registry)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        self.scratch = scratch
        self.producer = Producer({"test.mock.num.brokers": 1, "enable.metrics.push": False})

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        del self.producer

    def job(self, **kinds):
        """Deals rows to four partitions, with every third in the second schema."""
        job = self.scratch.job(**kinds)
        for n, url in enumerate(self.scratch.columns()["url"]):
            version, value = 2 if n % 3 == 2 else 1, io.BytesIO()
            value.write(b"\0" + version.to_bytes(4, "big"))
            fastavro.schemaless_writer(value, SCHEMAS[version], {"id": n, "url": url, "score": n})
            self.producer.produce("uploads", value.getvalue(), partition=n % 4)
        assert self.producer.flush(PATIENCE) == 0
        (broker,) = self.producer.list_topics(timeout=PATIENCE).brokers.values()
        return job | {
            "inputs": f"kafka://{broker.host}:{broker.port}/uploads",
            "kafka_until_end": True,
            "kafka_registry": f"http://127.0.0.1:{self.server_address[1]}",
            "kafka_registry_auth": {"token": TOKEN},
        }
