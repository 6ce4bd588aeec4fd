"""python -c SCRIPT FOLDER ACCOUNT PATH: resumes the paused deployment at PATH, once its export is in FOLDER."""

import json
import os
import ssl
import sys
import time
from pathlib import Path
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

folder, account, path = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
while not (folder / "exported").is_dir():
    time.sleep(1)

host = os.environ["KUBERNETES_SERVICE_HOST"]
if ":" in host:
    host = f"[{host}]"
patch = [
    # A later deploy may have paused it for another export.
    {"op": "test", "path": "/metadata/annotations/sdtriton~1export", "value": folder.name},
    {"op": "add", "path": "/spec/paused", "value": False},
]
headers = {"Authorization": f"Bearer {(account / 'token').read_text()}", "Content-Type": "application/json-patch+json"}
url = f"https://{host}:{os.environ['KUBERNETES_SERVICE_PORT']}{path}"
opener = build_opener(ProxyHandler({}), HTTPSHandler(context=ssl.create_default_context(cafile=account / "ca.crt")))
opener.open(Request(url, json.dumps(patch).encode(), headers, method="PATCH"), timeout=60)
