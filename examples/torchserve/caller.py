"""Before and after the move: python caller.py http://localhost:8080 photo.jpg painting.jpg"""

import sys
from pathlib import Path

import requests

server, photo, painting = sys.argv[1:]
response = requests.post(
    f"{server}/predictions/painting",
    files={"data": Path(photo).read_bytes()},
    data={"frame": "black", "seed": 7},
    timeout=120,
)
if response.status_code != 200:
    sys.exit(response.json()["message"])
Path(painting).write_bytes(response.content)
