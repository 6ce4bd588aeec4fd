"""Renders the objects that `ops deploy kubernetes --dry-run` prints."""

import base64
import re

from ...client.errors import SdtritonError
from .programs import has_cluster
from .release import Release
from .values import ChartValues, with_secrets

# Matches a line of the chart's output that holds a secret, as its key and its value.
_SECRET_LINE = re.compile(r"^(  (?:api-key|hf-token): )(.*)$", re.MULTILINE)
_LEFT_OUT = base64.b64encode(b"left out").decode()


def render_without_secrets(release: Release, values: ChartValues, api_key: str | None) -> str:
    """Returns the objects that a deploy would apply, as YAML.

    The output ends up in logs, so it has no secret from the cluster or the environment.
    """
    first_install = release.render_first_install(values)
    if not has_cluster():
        release.report("kubectl points to no cluster, so these are the objects of a first install, with a random key.")
        return first_install
    try:
        objects = release.render_upgrade(with_secrets(values, api_key))
    except SdtritonError as error:
        raise SdtritonError(f"{error}\nTo see a first install's objects with no cluster, set KUBECONFIG=none") from None
    release.report("The cluster's and the environment's secrets are left out, and a random key stands in their place.")
    placeholders = dict(_SECRET_LINE.findall(first_install))
    return _SECRET_LINE.sub(lambda line: line[1] + placeholders.get(line[1], _LEFT_OUT), objects)
