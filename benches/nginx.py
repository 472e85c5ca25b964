"""Debian's nginx on loopback, serving one folder."""

import os
import resource
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

ECHO_MODULE = Path("/usr/lib/nginx/modules/ngx_http_echo_module.so")
DELAYED = """
    location ~ ^/after/([0-9.]+)(/.*)$ { echo_sleep $1; echo_exec $2; }""" + "".join(
    f"location = /status/{status} {{ return {status}; }}" for status in (403, 404, 500, 503)
)
PROXY = """
    location / {{ echo_sleep {seconds}; echo_exec @behind; }}
    location @behind {{
      proxy_pass http://behind; proxy_http_version 1.1; proxy_buffering off; proxy_buffer_size 256k;
      proxy_buffers 4 256k; proxy_set_header Host $http_host; proxy_set_header Connection "";
    }}"""
CONFIG = """
{preamble}
daemon off; pid nginx.pid; error_log stderr; master_process off;
events {{ worker_connections {connections}; }}
http {{
  access_log off; sendfile on; tcp_nopush on; keepalive_requests 1000000;
  default_type application/octet-stream;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
  uwsgi_temp_path .; scgi_temp_path .;
  {upstream}
  server {{
    {listens}
    {tls}
    root "{root}";{delayed}
  }}
}}
"""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


@contextmanager
def serve(
    root: Path,
    listens: Sequence[str],
    *,
    delays: bool = False,
    certificates: Path | None = None,
    delayed_proxy: tuple[str, float] | None = None,
) -> Iterator[int]:
    """Serves `root` at each `[ADDRESS:]PORT[ ssl]`, and gives the id of nginx's process.

    With `delays`, /after/SECONDS/PATH waits, and /status/CODE fails. With `delayed_proxy`, each
    request waits that many seconds, and then goes to that address.
    """
    program = shutil.which("nginx", path=os.environ["PATH"] + ":/usr/sbin")
    behind, seconds = delayed_proxy or ("", 0)
    if program is None or ((delays or behind) and not ECHO_MODULE.exists()):
        raise SystemExit("run: apt-get install nginx-light libnginx-mod-http-echo")
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    preamble = f"load_module {ECHO_MODULE};" if delays or behind else ""
    # Real hosts do not share sessions, so no handshake may be resumed.
    tls = (
        f'ssl_certificate "{certificates}/server.pem"; ssl_protocols TLSv1.2 TLSv1.3;'
        f'ssl_certificate_key "{certificates}/server.key"; ssl_session_tickets off;'
    )
    config = CONFIG.format(
        preamble=preamble + ("user root;" if os.geteuid() == 0 else ""),
        connections=min(descriptors, 32768),
        listens="\n".join(f"listen {address} backlog=4096;" for address in listens),
        tls=tls if certificates else "",
        root=root,
        delayed=DELAYED if delays else PROXY.format(seconds=seconds) if behind else "",
        upstream=f"upstream behind {{ server {behind}; keepalive 512; }}" if behind else "",
    )
    with tempfile.TemporaryDirectory() as home:
        Path(home, "nginx.conf").write_text(config)
        with subprocess.Popen([program, "-p", home, "-c", "nginx.conf", "-e", "stderr"]) as server:
            try:
                while not Path(home, "nginx.pid").exists():
                    if server.poll() is not None:
                        raise SystemExit("nginx did not start")
                    time.sleep(0.02)
                yield server.pid
            finally:
                server.terminate()
