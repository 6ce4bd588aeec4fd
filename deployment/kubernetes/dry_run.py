"""What `ops deploy kubernetes --dry-run` prints."""

import base64
import re
from typing import Any

from ...client.errors import SdtritonError
from ...ops.options import tell
from .release import Release, has_cluster

# The chart's secrets, by their lines.
_SECRET = re.compile(r"^(  (?:api-key|hf-token): )(.*)$", re.MULTILINE)
_LEFT_OUT = base64.b64encode(b"left out").decode()


def show_objects(release: Release, values: dict[str, Any], with_secrets: dict[str, Any]) -> str:
    """The output ends up in logs, so it has no secret from the cluster or the environment."""
    first_install = release.render(values)
    if not has_cluster():
        tell("kubectl points to no cluster, so these are the objects of a first install, with a random key.")
        return first_install
    try:
        objects = release.rehearse(with_secrets)
    except SdtritonError as error:
        raise SdtritonError(f"{error}\nTo see a first install's objects with no cluster, set KUBECONFIG=none") from None
    tell("The cluster's and the environment's secrets are left out, and a random key stands in their place.")
    stand_ins = dict(_SECRET.findall(first_install))
    return _SECRET.sub(lambda line: line[1] + stand_ins.get(line[1], _LEFT_OUT), objects)
